//! Launches, copies, fills, queries, exports and allocations.

use restow_watch::{Kind, report_work, unwatched};

use crate::harness::Heard::{Shortage, Upload, Work};
use crate::harness::*;

#[test]
fn a_launch_names_the_pointers_in_its_parameters_and_reads_no_further() {
    let (_turn, stream) = start();
    #[repr(C, packed(4))]
    struct Packed(u32, u64, u32);
    let (_, function) = kernel(&[8, 4, 16, 16]);
    // Only the first half of the second parameter, and two words of the last, belong to the launch.
    let values = (A, C, Packed(u32::MAX, B, u32::MAX), [7, A + 8, C]);
    let parameters = [at(&values.0), at(&values.1), at(&values.2), at(&values.3)];
    let (words, arguments) = ([A, B, A + 8], launch(function, stream, at(&parameters), 0));
    assert_eq!(heard(|| succeed("cuLaunchKernel", &arguments)), [queued(stream, &words)]);
    assert_eq!(heard_of("cuLaunchCooperativeKernel", &arguments), [queued(stream, &words)]);
    let config = [1, 1, 1, 1, stream, 0, 0];
    let arguments = [at(&config), function, at(&parameters)];
    assert_eq!(heard_of("cuLaunchKernelEx", &arguments), [queued(stream, &words)]);
}

#[test]
fn a_buffer_of_parameters_is_read_to_its_given_size() {
    let (_turn, stream) = start();
    let (buffer, size) = ([A, B, C], 16_u64);
    let extra = [2, at(&size), 1, at(&buffer), 0];
    let arguments = launch(kernel(&[16]).1, stream, 0, at(&extra));
    assert_eq!(heard_of("cuLaunchKernel", &arguments), [queued(stream, &[A, B])]);
}

#[test]
fn a_reused_handle_gets_its_new_kernels_sizes() {
    let (_turn, stream) = start();
    let (values, (module, function)) = ([A, B], kernel(&[8]));
    let parameters = [at(&values)];
    let arguments = launch(function, stream, at(&parameters), 0);
    assert_eq!(heard_of("cuLaunchKernel", &arguments), [queued(stream, &[A])]);
    unwatched(|| succeed("cuModuleUnload", &[module]));
    assert_eq!(kernel(&[16]).1, function);
    assert_eq!(heard_of("cuLaunchKernel", &arguments), [queued(stream, &[A, B])]);
}

#[test]
fn a_kernel_that_cannot_be_read_is_unknown_until_it_can() {
    let (_turn, stream) = start();
    let parameters = [at(&A)];
    let arguments = launch(kernel(&[8]).1, stream, at(&parameters), 0);
    fail("cuFuncGetParamInfo", OUT_OF_MEMORY);
    assert_eq!(heard_of("cuLaunchKernel", &arguments), [Work(Kind::Unknown, vec![])]);
    assert_eq!(heard_of("cuLaunchKernel", &arguments), [queued(stream, &[A])]);
}

#[test]
fn each_default_stream_has_one_name() {
    let _turn = start();
    let function = kernel(&[]).1;
    for (name, given, named) in
        [("", 0, 0), ("", 1, 0), ("", 2, 2), ("_ptsz", 0, 2), ("_ptsz", 1, 0)]
    {
        let heard = heard_of(&format!("cuLaunchKernel{name}"), &launch(function, given, 0, 0));
        assert_eq!(heard, [queued(named, &[])]);
    }
    assert_eq!(heard_of("cuMemcpy_ptds", &[A, B, 4]), [queued(2, &[A, B])]);
}

#[test]
fn copies_fills_and_stream_operations_name_their_operands() {
    let (_turn, stream) = start();
    let check = |name, arguments: &[u64], stream, words: &[u64]| {
        assert_eq!(heard_of(name, arguments), [queued(stream, words)], "{name}");
    };
    check("cuMemcpyAsync", &[A, B, 64, stream], stream, &[A, B]);
    check("cuMemcpyPeerAsync", &[A, C, B, C, 64, stream], stream, &[A, B]);
    check("cuMemsetD2D32Async", &[A, C, C, 1, 1, stream], stream, &[A]);
    check("cuStreamWaitValue32_v2", &[stream, A + 1, C], stream, &[A + 1]);

    // Each operand has offsets, a type of memory, a pointer for the host and one for the device.
    let plane = [[3, 2, 2, C, A, 0, 100], [0, 0, 4, C, B, 0, 100]];
    let plane = [plane.as_flattened(), &[8, 1]].concat();
    check("cuMemcpy2D_v2", &[at(&*plane)], 0, &[B, A, A + 203]);
    let block = [[0, 0, 0, 0, 3, C, C, C, 0, 0, 0], [3, 2, 1, 0, 2, C, B, 0, 0, 100, 10]];
    let block = [block.as_flattened(), &[8, 1, 1]].concat();
    check("cuMemcpy3DAsync_v2", &[at(&*block), stream], stream, &[B, B + 1203]);

    let (targets, sources, sizes) = ([A, A + 8, C], [B, B + 8, C], [8_u64; 3]);
    let batch = [at(&targets), at(&sources), at(&sizes), 2, 0, 0, 0, stream];
    check("cuMemcpyBatchAsync_v2", &batch, stream, &[A, B, A + 8, B + 8]);
    let batch = [at(&targets), at(&sizes), 2, 0, 0, 0, 0, stream];
    check("cuMemPrefetchBatchAsync", &batch, stream, &[A, A + 8]);
    let blocks = [
        [1, A, 0, 0, 0, 2, C, 0, 0, 0, 8, 1, 1, 0],
        [1, A + 8, 0, 0, 0, 1, B, 0, 0, 0, 8, 1, 1, 0],
    ];
    check("cuMemcpy3DBatchAsync_v2", &[2, at(&blocks), 0, stream], stream, &[A, B, A + 8]);
    let jobs = [[8, 8, A, B, C, 0, 0, 0], [8, 8, 0, B + 8, C + 8, 0, 0, 0]];
    check(
        "cuMemBatchDecompressAsync",
        &[at(&jobs), 2, 0, 0, stream],
        stream,
        &[A, B, C, B + 8, C + 8],
    );
    // The count has 32 bits, and the upper half of its register holds anything.
    let operations = [[2, A, 0, 0, 0, 0], [6, C, 0, 0, 0, 0], [8, 0, B, 0, 0, 0]];
    check("cuStreamBatchMemOp_v2", &[stream, 3 | 9 << 32, at(&operations)], stream, &[A, B]);
}

#[test]
fn null_arguments_reach_the_driver() {
    let _turn = start();
    for name in ["cuLaunchKernelEx", "cuMemcpy2D_v2", "cuMemcpy3DAsync_v2", "cuTexObjectCreate"] {
        assert_eq!(call(name, &[]), NOT_SUPPORTED, "{name}");
    }
    assert_eq!(call("cuMemcpyBatchAsync_v2", &[0, 0, 0, 5]), NOT_SUPPORTED);
    assert_eq!(call("cuMemcpy3DBatchAsync_v2", &[u64::MAX, at(&A)]), NOT_SUPPORTED);
}

#[test]
fn a_small_upload_gives_its_pointers_before_it_runs() {
    let (_turn, stream) = start();
    let (device, pinned) = (make("cuMemAlloc_v2", &[1 << 20]), make("cuMemHostAlloc", &[4096]));
    let mut table = vec![5; 8193];
    (table[0], table[8191], table[8192]) = (A, B, C);
    let upload = |target, source, size| {
        let mut heard = heard_of("cuMemcpyHtoDAsync_v2", &[target, source, size, stream]);
        assert_eq!(heard.pop(), Some(queued(stream, &[target, source])));
        heard
    };
    assert_eq!(
        upload(device, at(&*table), 65536),
        [Upload(vec![(device, A), (device + 65528, B)])]
    );
    assert_eq!(upload(device, at(&*table), 65544), []);
    assert_eq!(upload(device, at(&table[1..]), 64), []);
    // Words count where they are aligned on the device.
    assert_eq!(upload(device + 4, at(&table[8191]) - 4, 19), [Upload(vec![(device + 8, B)])]);
    succeed("cuStreamSynchronize", &[stream]);

    // SAFETY: the pinned memory is writable.
    unsafe { *(pinned as *mut u64) = C };
    assert_eq!(upload(device + 4096, pinned, 8), [Upload(vec![(device + 4096, C)])]);
    let copy = |source| heard_of("cuMemcpyAsync", &[device + 4096, source, 8, stream]);
    assert_eq!(copy(pinned)[0], Upload(vec![(device + 4096, C)]));
    assert_eq!(copy(at(&B))[0], Upload(vec![(device + 4096, B)]));
    // The device holds pointers here, and the processor would fault on an address that is only reserved.
    for source in [device + 8, make("cuMemAddressReserve", &[2 << 20])] {
        assert_eq!(copy(source), [queued(stream, &[device + 4096, source])]);
        // The driver refuses this target, and so does not read the source either.
        assert_eq!(upload(A, source, 8), []);
    }

    let mut rows = [[0, C]; 2000];
    (rows[0][0], rows[1999][0]) = (A, B);
    let plane = [0, 0, 1, at(&rows), 0, 0, 16, 0, 0, 2, 0, device, 0, 8, 8, 2000];
    assert_eq!(
        heard_of("cuMemcpy2D_v2", &[at(&plane)])[0],
        Upload(vec![(device, A), (device + 1999 * 8, B)])
    );
}

#[test]
fn only_uploads_and_exports_are_heard_while_reports_are_off() {
    let (_turn, stream) = start();
    let (table, linear, array) = ([C], [2, A], [0, A]);
    let calls = || {
        call("cuMemcpyHtoDAsync_v2", &[B, at(&table), 8, stream]);
        call("cuTensorMapEncodeTiled", &[C, 0, 0, A]);
        call("cuLaunchGrid", &[]);
        call("cuIpcGetMemHandle", &[C, B]);
        call("cuTexObjectCreate", &[0, at(&linear)]);
        call("cuTexObjectCreate", &[0, at(&array)]);
    };
    let exports = || [vec![B], vec![A], vec![]].map(|words| Work(Kind::Exported, words));
    let on = heard(calls);
    let others =
        [queued(stream, &[B, at(&table)]), Work(Kind::Query, vec![A]), Work(Kind::Unknown, vec![])];
    assert_eq!((&on[1..4], &on[4..]), (&others[..], &exports()[..]));
    assert_eq!(heard(|| unwatched(calls)), []);
    report_work(false);
    let off = heard(calls);
    assert_eq!((&off[0], &off[1..]), (&Upload(vec![(B, C)]), &exports()[..]));
}

#[test]
fn an_unknown_function_is_reported_and_gets_all_its_arguments() {
    let _turn = start();
    assert_eq!(restow_watch::unknown_functions(), ["cuStandInInvention"]);
    #[repr(C)]
    struct Words([u64; 20]);
    type Invention = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, f32, f64, Words) -> u32;
    let on_stack = Words(std::array::from_fn(|index| index as u64 + 9));
    let heard = heard(|| {
        // SAFETY: this is the function's type.
        let sum = unsafe {
            DRIVER.get::<Invention>(b"cuStandInInvention").unwrap()(
                1, 2, 3, 4, 5, 6, 7., 8., on_stack,
            )
        };
        assert_eq!(sum, (1..=28).map(|it| it * it).sum());
    });
    assert_eq!(heard, [Work(Kind::Unknown, vec![])]);
}

#[test]
fn a_call_that_the_observer_refuses_does_not_run() {
    let (_turn, stream) = start();
    let arguments = launch(kernel(&[]).1, stream, 0, 0);
    fail("cuLaunchKernel", NOT_SUPPORTED);
    REFUSAL.set(Some(OUT_OF_MEMORY));
    let heard = heard(|| assert_eq!(call("cuLaunchKernel", &arguments), OUT_OF_MEMORY));
    assert_eq!(heard, [queued(stream, &[])]);
    REFUSAL.set(None);
    assert_eq!(
        call("cuLaunchKernel", &arguments),
        NOT_SUPPORTED,
        "the planned failure is still due"
    );
}

#[test]
fn a_call_that_lacks_device_memory_is_tried_again_if_there_is_room() {
    let (_turn, stream) = start();
    report_work(false);
    let mut made = 0_u64;
    let out = &raw mut made as u64;
    let launch = launch(kernel(&[]).1, stream, 0, 0);
    let (on_device, on_host) = ([1_u32, 0, 1, 0, 0, 0, 0, 0], [1_u32, 0, 3, 0, 0, 0, 0, 0]);
    let cases: [(_, _, &[u64], _); 4] = [
        ("cuMemAlloc", "cuMemAlloc_v2", &[out, 4096], Some(4096)),
        ("cuMemCreate", "cuMemCreate", &[out, 2 << 20, at(&on_device)], Some(2 << 20)),
        ("cuModuleLoadData", "cuModuleLoadData", &[out, at(c".version")], None),
        ("cuLaunchKernel", "cuLaunchKernel", &launch, None),
    ];
    for (function, name, arguments, bytes) in cases {
        for (has_room, status) in [(false, OUT_OF_MEMORY), (true, 0)] {
            HAS_ROOM.set(has_room);
            fail(function, OUT_OF_MEMORY);
            assert_eq!(
                heard(|| assert_eq!(call(name, arguments), status)),
                [Shortage(bytes)],
                "{name}"
            );
        }
    }
    fail("cuMemAllocPitch_v2", OUT_OF_MEMORY);
    assert_eq!(heard_of("cuMemAllocPitch_v2", &[out, out, 100, 30]), [Shortage(Some(3000))]);
    fail("cuMemCreate", OUT_OF_MEMORY);
    assert_eq!(heard_of("cuMemCreate", &[out, 2 << 20, at(&on_host)]), []);
    fail("cuMemAlloc", OUT_OF_MEMORY);
    assert_eq!(heard(|| unwatched(|| call("cuMemAlloc_v2", &[out, 4096]))), []);
}
