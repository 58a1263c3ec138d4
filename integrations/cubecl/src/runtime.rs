//! The runtime, and the program's hold on a device that restow serves.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{LazyLock, Mutex, PoisonError};

use cubecl_common::device::{Device, DeviceId, ServiceId};
use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_core::ir::TargetProperties;
use cubecl_core::zspace::{Shape, Strides};
use cubecl_runtime::client::Client;
#[cfg(not(cubecl_0_11))]
use cubecl_runtime::runtime::{DeviceDescription, DevicePower, DeviceTemperature};
use cubecl_runtime::runtime::{DeviceUtilization, Runtime, UtilizationUnavailable};
use restow::storage::StorageError;
use restow::{Config, Manager, Report};

use crate::connection::Connection;
use crate::engine::Engine;
use crate::error::Error;
use crate::pages::Pages;
use crate::server::RestowServer;
use crate::stock_server::StockServer;

/// By the stock runtime's server.
static OPEN: LazyLock<Mutex<HashMap<ServiceId, Restow>>> = LazyLock::new(Mutex::default);

/// The CubeCL runtime `R`, with restow managing its memory. It has `R`'s devices.
///
/// The first call for a device's client opens it with the default [`Config`], unless
/// [`open`](Self::open) came first.
#[derive(Clone, Debug)]
pub struct RestowRuntime<R>(PhantomData<R>);

impl<R: Runtime> RestowRuntime<R> {
    /// Puts restow on a device, until the program ends.
    ///
    /// What does not fit the budget or the device [spills](Config::spill_by_default) into half of the host
    /// memory that is free now, unless `config` has a cap of its own or forbids [parking](Config::park).
    ///
    /// # Errors
    /// [`Error::AlreadyOpen`], [`Error::Manager`] for a configuration that it cannot have, or the
    /// stock runtime's failure.
    ///
    /// # Panics
    /// If the stock runtime does, as it may for a device that does not exist.
    pub fn open(device: &R::Device, config: Config) -> Result<Restow, Error> {
        Self::open_with(device, config, Connection::plain)
    }

    pub(crate) fn open_with(
        device: &R::Device,
        config: Config,
        connect: impl FnOnce(&StockServer) -> Result<Connection, StorageError>,
    ) -> Result<Restow, Error> {
        match Self::get_or_open(device, config, connect)? {
            (restow, true) => Ok(restow),
            (_, false) => Err(Error::AlreadyOpen),
        }
    }

    /// Also says whether this call opened it.
    fn get_or_open(
        device: &R::Device,
        config: Config,
        connect: impl FnOnce(&StockServer) -> Result<Connection, StorageError>,
    ) -> Result<(Restow, bool), Error> {
        if let Some(restow) = Self::find(device) {
            return Ok((restow, false));
        }
        let stock = R::client(device);
        let service = stock.service_id();
        // Making a server needs the device's thread, which may itself be asking for a client. So no
        // lock is held meanwhile, and CubeCL's registry decides a race.
        let server = RestowServer::<R>::new(stock, config, connect)?;
        let is_first = Client::try_init(service.device, server).is_ok();
        let restow = Restow {
            client: Client::load::<RestowServer<R>>(service.device),
            engine: DeviceHandle::<RestowServer<R>>::new(service.device)
                .seen_as(RestowServer::<R>::engine_of),
            #[cfg(feature = "burn")]
            burn: crate::burn_device::BurnDevice::new(R::can_read_tensor),
            #[cfg(feature = "vulkan")]
            wgpu: None,
        };
        Ok((Self::remember(device, restow), is_first))
    }

    pub(crate) fn find(device: &R::Device) -> Option<Restow> {
        let open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.get(&ServiceId::of::<R::Server>(device.to_id())).cloned()
    }

    /// Returns the first that was remembered for the device.
    pub(crate) fn remember(device: &R::Device, restow: Restow) -> Restow {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.entry(ServiceId::of::<R::Server>(device.to_id())).or_insert(restow).clone()
    }
}

impl<R: Runtime> Runtime for RestowRuntime<R> {
    type Server = RestowServer<R>;
    type Device = R::Device;

    fn client(device: &R::Device) -> Client {
        let opened = Self::get_or_open(device, Config::new(), Connection::plain);
        opened.unwrap_or_else(|error| panic!("restow cannot serve {device:?}: {error}")).0.client
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        R::can_read_tensor(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        R::target_properties()
    }

    fn enumerate_devices(type_id: u16) -> Vec<DeviceId> {
        R::enumerate_devices(type_id)
    }

    fn enumerate_all_devices() -> Vec<DeviceId> {
        R::enumerate_all_devices()
    }

    fn enumerate_devices_like(device: DeviceId) -> Vec<DeviceId> {
        R::enumerate_devices_like(device)
    }

    fn find_device(device: DeviceId) -> Result<(), usize> {
        R::find_device(device)
    }

    fn is_available() -> bool {
        R::is_available()
    }

    #[cfg(not(cubecl_0_11))]
    fn description(device: &R::Device) -> Option<DeviceDescription> {
        R::description(device)
    }

    fn utilization(device: &R::Device) -> Result<DeviceUtilization, UtilizationUnavailable> {
        R::utilization(device)
    }

    #[cfg(not(cubecl_0_11))]
    fn temperature(device: &R::Device) -> Result<DeviceTemperature, UtilizationUnavailable> {
        R::temperature(device)
    }

    #[cfg(not(cubecl_0_11))]
    fn power(device: &R::Device) -> Result<DevicePower, UtilizationUnavailable> {
        R::power(device)
    }
}

/// A device that restow serves. Clones are the same device, and dropping them closes nothing.
///
/// Each call takes its turn after the work that CubeCL has been handed. Burn's fusion may still hold
/// work and drops back: `Device::sync` hands those over.
#[derive(Clone)]
pub struct Restow {
    client: Client,
    engine: DeviceHandle<Engine>,
    #[cfg(feature = "burn")]
    burn: crate::burn_device::BurnDevice,
    #[cfg(feature = "vulkan")]
    pub(crate) wgpu: Option<cubecl_wgpu::WgpuSetup>,
}

impl Restow {
    /// Its CubeCL client.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Its Burn device, which is the same at every call.
    #[cfg(feature = "burn")]
    pub fn burn(&self) -> burn::tensor::Device {
        self.burn.get(&self.client)
    }

    /// wgpu's adapter, device and queue, if it came from [`open_vulkan`](crate::open_vulkan).
    #[cfg(feature = "vulkan")]
    pub fn wgpu(&self) -> Option<&cubecl_wgpu::WgpuSetup> {
        self.wgpu.as_ref()
    }

    /// The manager's figures.
    pub fn report(&self) -> Report {
        self.with_manager(Manager::report)
    }

    /// Lends out the manager, to change its budget or to record a journal. `call` runs on the device's
    /// own thread, and must not use this device's client.
    pub fn with_manager<T: Send>(&self, call: impl FnOnce(&Manager<Pages>) -> T + Send) -> T {
        self.with_engine(|Engine { memory, .. }| {
            memory.free_all_dropped();
            let answer = call(&memory.manager);
            memory.stock.return_dropped_pages();
            answer
        })
    }

    /// Sends every tensor to the host, and gives the device's memory back. Later work fetches what it needs.
    /// The result says what had to stay: a graph's tensors count as bound.
    ///
    /// # Errors
    /// As [`Manager::sleep`].
    pub fn sleep(&self) -> restow::Result<restow::Asleep> {
        self.with_engine(|engine| engine.memory.give_back(|manager, copies| manager.sleep(copies)))
    }

    /// Brings back all that [`sleep`](Self::sleep) sent away.
    ///
    /// # Errors
    /// As [`Manager::wake`].
    pub fn wake(&self) -> restow::Result<()> {
        self.with_engine(|Engine { memory, .. }| {
            memory.free_all_dropped();
            memory.manager.wake(&mut memory.copies)
        })
    }

    /// Moves every operand of each launch from now on, to show up an address that was kept too long.
    #[cfg(feature = "stress")]
    pub fn stress(&self, stress: crate::Stress) {
        self.with_engine(|engine| {
            engine.memory.copies.is_broken = stress == crate::Stress::MoveWithoutCopying;
            engine.stress.get_or_insert_default();
        });
    }

    /// How many operands [`stress`](Self::stress) has moved.
    #[cfg(feature = "stress")]
    pub fn forced_moves(&self) -> u64 {
        self.with_engine(|engine| engine.stress.as_ref().map_or(0, |it| it.moves))
    }

    fn with_engine<T: Send>(&self, call: impl FnOnce(&mut Engine) -> T + Send) -> T {
        self.engine.submit_blocking(call).unwrap_or_resume()
    }
}

impl fmt::Debug for Restow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Restow").field(&self.client.name()).finish()
    }
}
