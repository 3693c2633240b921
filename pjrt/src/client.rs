//! Clients, their devices, and executables.

use std::collections::BTreeMap;
use std::sync::Arc;

use tpu_dist_collectives::DeviceId;

use crate::plugin::text;
use crate::{Buffer, CompileOptions, Error, Plugin, Program, Value, call, raw_slice, sys, value};

/// What a plugin says of one device.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    /// Its id.
    pub id: DeviceId,
    /// Its kind, such as `TPU v5 lite`.
    pub kind: String,
    /// `coords`, `core_on_chip`, `slice_index` and the like.
    pub attributes: BTreeMap<String, Value>,
}

impl Device {
    /// # Safety
    /// `raw` must be a live description of `plugin`.
    pub(crate) unsafe fn read(plugin: Plugin, raw: *mut sys::PJRT_DeviceDescription) -> Result<Self, Error> {
        // SAFETY: the caller's promise; the description owns what the calls return.
        unsafe {
            let id = call!(
                plugin,
                PJRT_DeviceDescription_Id,
                PJRT_DeviceDescription_Id_Args { device_description: raw }
            )?;
            let kind = call!(
                plugin,
                PJRT_DeviceDescription_Kind,
                PJRT_DeviceDescription_Kind_Args { device_description: raw }
            )?;
            let all = call!(
                plugin,
                PJRT_DeviceDescription_Attributes,
                PJRT_DeviceDescription_Attributes_Args { device_description: raw }
            )?;
            let attributes = raw_slice(all.attributes, all.num_attributes);
            Ok(Self {
                id: DeviceId(id.id as u32),
                kind: text(kind.device_kind, kind.device_kind_size),
                attributes: attributes.iter().filter_map(|raw| Value::from_raw(raw)).collect(),
            })
        }
    }
}

pub(crate) struct Handle {
    pub plugin: Plugin,
    pub raw: *mut sys::PJRT_Client,
}

// SAFETY: a PJRT client may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: every buffer and executable holds the handle, so none is left.
        let _ =
            unsafe { call!(self.plugin, PJRT_Client_Destroy, PJRT_Client_Destroy_Args { client: self.raw }) };
    }
}

/// A connection to a plugin's devices. Clones share it.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Handle>);

impl Plugin {
    /// Starts the plugin's runtime, which may claim the devices.
    pub fn client(self, options: &[(&str, Value)]) -> Result<Client, Error> {
        let options = value::to_raw(options);
        let function = "PJRT_Client_Create";
        let missing = || Error::Call { function, message: "the plugin does not have this function".into() };
        let create = self.api().PJRT_Client_Create.ok_or_else(missing)?;
        let mut args = Padded::new(sys::PJRT_Client_Create_Args::new());
        args.known.struct_size = size_of_val(&args);
        (args.known.create_options, args.known.num_options) = (options.as_ptr(), options.len());
        // SAFETY: the options outlive the call, and `args` has the size that it states.
        unsafe { self.check(function, create((&raw mut args).cast())) }?;
        Ok(Client(Arc::new(Handle { plugin: self, raw: args.known.client })))
    }
}

impl Client {
    /// Every device of the job.
    pub fn devices(&self) -> Result<Vec<Device>, Error> {
        // SAFETY: the client is live, and owns the list.
        unsafe {
            let all =
                call!(self.0.plugin, PJRT_Client_Devices, PJRT_Client_Devices_Args { client: self.0.raw })?;
            self.describe(raw_slice(all.devices, all.num_devices))
        }
    }

    /// The devices that this process drives. Elsewhere, `local` is an index into this list.
    pub fn local_devices(&self) -> Result<Vec<Device>, Error> {
        // SAFETY: the devices are this client's.
        unsafe { self.describe(self.addressable()?) }
    }

    /// # Safety
    /// The devices must be this client's.
    unsafe fn describe(&self, devices: &[*mut sys::PJRT_Device]) -> Result<Vec<Device>, Error> {
        let plugin = self.0.plugin;
        // SAFETY: the caller's promise.
        let read = |&device| unsafe {
            let found = call!(
                plugin,
                PJRT_Device_GetDescription,
                PJRT_Device_GetDescription_Args { device: device }
            )?;
            Device::read(plugin, found.device_description)
        };
        devices.iter().map(read).collect()
    }

    fn addressable(&self) -> Result<&[*mut sys::PJRT_Device], Error> {
        // SAFETY: the client is live, and owns the list.
        unsafe {
            let own = call!(
                self.0.plugin,
                PJRT_Client_AddressableDevices,
                PJRT_Client_AddressableDevices_Args { client: self.0.raw }
            )?;
            Ok(raw_slice(own.addressable_devices, own.num_addressable_devices))
        }
    }

    pub(crate) fn local(&self, function: &'static str, local: usize) -> Result<*mut sys::PJRT_Device, Error> {
        let missing = || Error::Call { function, message: format!("there is no local device {local}") };
        self.addressable()?.get(local).copied().ok_or_else(missing)
    }

    /// Compiles `program` and loads it on its devices.
    pub fn compile(&self, program: Program, options: &CompileOptions) -> Result<Executable, Error> {
        let (plugin, program, options) = (self.0.plugin, program.to_raw(), options.encode());
        // SAFETY: the program and the options outlive the call, and `plain` is destroyed once.
        unsafe {
            let compiled = call!(
                plugin,
                PJRT_Client_Compile,
                PJRT_Client_Compile_Args {
                    client: self.0.raw,
                    program: &program,
                    compile_options: options.as_ptr().cast(),
                    compile_options_size: options.len(),
                }
            )?;
            let mut loaded = Executable { client: self.clone(), raw: compiled.executable, outputs: 0 };
            let plain = call!(
                plugin,
                PJRT_LoadedExecutable_GetExecutable,
                PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable: loaded.raw }
            )?;
            let count = call!(
                plugin,
                PJRT_Executable_NumOutputs,
                PJRT_Executable_NumOutputs_Args { executable: plain.executable }
            );
            call!(
                plugin,
                PJRT_Executable_Destroy,
                PJRT_Executable_Destroy_Args { executable: plain.executable }
            )?;
            loaded.outputs = count?.num_outputs;
            Ok(loaded)
        }
    }
}

/// A compiled module, ready to run.
pub struct Executable {
    client: Client,
    raw: *mut sys::PJRT_LoadedExecutable,
    outputs: usize,
}

// SAFETY: a PJRT executable may be used from any thread.
unsafe impl Send for Executable {}
// SAFETY: as above.
unsafe impl Sync for Executable {}

impl Executable {
    /// Launches on this process's devices, with one list of arguments for each, and gives one list of results
    /// for each. It need not wait: a result is ready when [`Buffer::is_ready`] says so.
    pub fn run(&self, arguments: &[Vec<&Buffer>]) -> Result<Vec<Vec<Buffer>>, Error> {
        let count = arguments.first().map_or(0, Vec::len);
        let foreign = |buffer: &&Buffer| !Arc::ptr_eq(&buffer.client.0, &self.client.0);
        if arguments.iter().any(|list| list.len() != count || list.iter().any(foreign)) {
            let message =
                "each device needs the same number of buffers, all from the executable's client".into();
            return Err(Error::Call { function: "PJRT_LoadedExecutable_Execute", message });
        }
        let inputs: Vec<Vec<_>> =
            arguments.iter().map(|list| list.iter().map(|buffer| buffer.raw).collect()).collect();
        let input_lists: Vec<_> = inputs.iter().map(|list| list.as_ptr()).collect();
        let mut outputs = vec![vec![std::ptr::null_mut(); self.outputs]; arguments.len()];
        let output_lists: Vec<_> = outputs.iter_mut().map(|list| list.as_mut_ptr()).collect();
        let mut options = Padded::new(sys::PJRT_ExecuteOptions::new());
        options.known.struct_size = size_of_val(&options);
        // SAFETY: every list has the stated length and outlives the call.
        unsafe {
            call!(
                self.client.0.plugin,
                PJRT_LoadedExecutable_Execute,
                PJRT_LoadedExecutable_Execute_Args {
                    executable: self.raw,
                    options: (&raw mut options).cast(),
                    argument_lists: input_lists.as_ptr(),
                    num_devices: arguments.len(),
                    num_args: count,
                    output_lists: output_lists.as_ptr(),
                }
            )
        }?;
        let wrap =
            |list: Vec<_>| list.into_iter().map(|raw| Buffer { client: self.client.clone(), raw }).collect();
        Ok(outputs.into_iter().map(wrap).collect())
    }
}

/// Plugins newer than `pjrt-sys` read further fields, for which zero means "none".
#[repr(C)]
struct Padded<T> {
    known: T,
    later: [usize; 16],
}

impl<T> Padded<T> {
    fn new(known: T) -> Self {
        Self { known, later: [0; 16] }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the plugin keeps what running launches still need.
        let _ = unsafe {
            call!(
                self.client.0.plugin,
                PJRT_LoadedExecutable_Destroy,
                PJRT_LoadedExecutable_Destroy_Args { executable: self.raw }
            )
        };
    }
}
