//! The calls that describe devices, and that retain contexts and make them current.

use crate::devices::{DEVICES, current, device, pop_current, push_current};
use crate::faults;
use crate::handle::Handle;
use crate::state::{call, lock};
use crate::status::{INVALID_CONTEXT, INVALID_VALUE, Status, status};

export! {
    cuInit cuDriverGetVersion cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxGetState
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxGetCurrent cuCtxGetDevice
}

extern "C" fn cuInit(_flags: u32) -> Status {
    status(faults::strike("cuInit"))
}

extern "C" fn cuDriverGetVersion(version: &mut i32) -> Status {
    *version = 13_000;
    0
}

extern "C" fn cuDeviceGetCount(count: &mut i32) -> Status {
    *count = DEVICES.len() as i32;
    0
}

extern "C" fn cuDeviceGet(id: &mut i32, number: i32) -> Status {
    status(device(number).map(|_| *id = number))
}

unsafe extern "C" fn cuDeviceGetName(name: *mut u8, room: i32, id: i32) -> Status {
    status(device(id).map(|device| {
        let text = device.name.to_bytes_with_nul();
        // SAFETY: the caller has `room` bytes there.
        unsafe { name.copy_from(text.as_ptr(), text.len().min(room as usize)) };
    }))
}

extern "C" fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, id: i32) -> Status {
    const UNIFIED_ADDRESSING: u32 = 41;
    const VIRTUAL_MEMORY: u32 = 102;
    const FILE_DESCRIPTORS: u32 = 103;
    const RDMA: u32 = 110;
    const HOST_NUMA_ID: u32 = 134;
    const HOST_VIRTUAL_MEMORY: u32 = 141;
    status(device(id).and_then(|device| {
        *value = match attribute {
            UNIFIED_ADDRESSING => 1,
            VIRTUAL_MEMORY | FILE_DESCRIPTORS | RDMA => device.granularity.is_some().into(),
            HOST_NUMA_ID => -1,
            // The device without virtual memory has an old driver, which does not know this one.
            HOST_VIRTUAL_MEMORY if device.granularity.is_some() => 1,
            _ => return Err(INVALID_VALUE),
        };
        Ok(())
    }))
}

extern "C" fn cuDevicePrimaryCtxRetain(context: &mut Handle, id: i32) -> Status {
    status(faults::strike("cuDevicePrimaryCtxRetain").and(device(id)).map(|_| {
        lock().contexts[id as usize].retains += 1;
        *context = id as usize + 1;
    }))
}

extern "C" fn cuDevicePrimaryCtxRelease_v2(id: i32) -> Status {
    status(device(id).and_then(|_| {
        let retains = &mut lock().contexts[id as usize].retains;
        retains.checked_sub(1).map(|fewer| *retains = fewer).ok_or(INVALID_CONTEXT)
    }))
}

extern "C" fn cuDevicePrimaryCtxGetState(id: i32, _flags: &mut u32, is_active: &mut i32) -> Status {
    status(device(id).map(|_| *is_active = (lock().contexts[id as usize].retains > 0).into()))
}

extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    let device = context.wrapping_sub(1);
    if lock().contexts.get(device).is_none_or(|context| context.retains == 0) {
        return INVALID_CONTEXT;
    }
    push_current(device);
    0
}

extern "C" fn cuCtxPopCurrent_v2(context: &mut Handle) -> Status {
    status(pop_current().map(|device| *context = device + 1))
}

extern "C" fn cuCtxGetCurrent(context: &mut Handle) -> Status {
    *context = current().map_or(0, |device| device + 1);
    0
}

extern "C" fn cuCtxGetDevice(id: &mut i32) -> Status {
    call("cuCtxGetDevice", |_, device| {
        *id = device as i32;
        Ok(())
    })
}
