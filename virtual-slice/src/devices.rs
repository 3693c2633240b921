//! Shows the engine's devices as the slice's. The engine's device `r` stands for rank `r`'s.
//!
//! Each function replaces the PJRT entry that takes its arguments, under that entry's safety contract.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use tpu_dist_collectives::DeviceId;
use tpu_dist_pjrt::{Value, call, sys};

use crate::Result;
use crate::job::Job;
use crate::table::{engine, forward};

static OWN_DEVICE: AtomicPtr<sys::PJRT_Device> = AtomicPtr::new(std::ptr::null_mut());

/// A list of one: this process's device.
pub(crate) fn own_list() -> *const *mut sys::PJRT_Device {
    OWN_DEVICE.as_ptr()
}

pub(crate) fn own() -> *mut sys::PJRT_Device {
    OWN_DEVICE.load(Ordering::Relaxed)
}

pub(crate) unsafe fn create_client(args: &mut sys::PJRT_Client_Create_Args) -> Result<()> {
    let job = Job::get()?;
    let count = Value::Int(job.devices.len() as i64).to_raw("cpu_device_count");
    let given = (args.create_options, args.num_options);
    (args.create_options, args.num_options) = (&count, 1);
    // SAFETY: the caller's arguments, with an option that outlives the call.
    let created = unsafe { forward!(PJRT_Client_Create, args) };
    (args.create_options, args.num_options) = given;
    created?;
    // SAFETY: the client has just been made.
    let own = unsafe {
        call!(
            engine()?,
            PJRT_Client_LookupDevice,
            PJRT_Client_LookupDevice_Args { client: args.client, id: job.rank.0 as i32 }
        )
    }?;
    OWN_DEVICE.store(own.device, Ordering::Relaxed);
    Ok(())
}

pub(crate) unsafe fn platform_version(args: &mut sys::PJRT_Client_PlatformVersion_Args) -> Result<()> {
    /// Changes with the rewrite, or with the plan's encoding.
    const FORMAT: u32 = 2;
    static VERSION: OnceLock<String> = OnceLock::new();
    // The core keys its compile caches by this text. So it names all that an executable depends on, and keeps
    // ours apart from a TPU's.
    let topology = &Job::get()?.topology;
    let (release, slices, slice) = (env!("CARGO_PKG_VERSION"), topology.slices(), topology.slice());
    let version = VERSION
        .get_or_init(|| format!("tpu-dist virtual slice {release}, format {FORMAT}, {slices} x {slice}"));
    (args.platform_version, args.platform_version_size) = (version.as_ptr().cast(), version.len());
    Ok(())
}

pub(crate) unsafe fn own_process(args: &mut sys::PJRT_Client_ProcessIndex_Args) -> Result<()> {
    args.process_index = Job::get()?.rank.0 as i32;
    Ok(())
}

pub(crate) unsafe fn addressable(args: &mut sys::PJRT_Client_AddressableDevices_Args) -> Result<()> {
    (args.addressable_devices, args.num_addressable_devices) = (own_list(), 1);
    Ok(())
}

pub(crate) unsafe fn is_addressable(args: &mut sys::PJRT_Device_IsAddressable_Args) -> Result<()> {
    args.is_addressable = args.device == own();
    Ok(())
}

pub(crate) unsafe fn lookup(args: &mut sys::PJRT_Client_LookupDevice_Args) -> Result<()> {
    let rank = Job::get()?.rank_of(DeviceId(args.id as u32))?;
    // SAFETY: the caller's client.
    args.device = unsafe {
        call!(
            engine()?,
            PJRT_Client_LookupDevice,
            PJRT_Client_LookupDevice_Args { client: args.client, id: rank.0 as i32 }
        )
    }?
    .device;
    Ok(())
}

pub(crate) unsafe fn assignment(args: &mut sys::PJRT_Client_DefaultDeviceAssignment_Args) -> Result<()> {
    let ids = Job::get()?.default_assignment(args.num_replicas as usize * args.num_partitions as usize)?;
    for (index, id) in ids.iter().enumerate().take(args.default_assignment_size) {
        // SAFETY: inside the caller's array.
        unsafe { args.default_assignment.add(index).write(id.0 as i32) };
    }
    Ok(())
}

/// # Safety
/// `description` must be a live one of the engine.
unsafe fn rank(description: *mut sys::PJRT_DeviceDescription) -> Result<usize> {
    // SAFETY: the caller's promise.
    let inner = unsafe {
        call!(
            engine()?,
            PJRT_DeviceDescription_Id,
            PJRT_DeviceDescription_Id_Args { device_description: description }
        )
    }?;
    Ok(inner.id as usize)
}

pub(crate) unsafe fn id(args: &mut sys::PJRT_DeviceDescription_Id_Args) -> Result<()> {
    // SAFETY: the caller's description.
    args.id = Job::get()?.devices[unsafe { rank(args.device_description) }?].id as i32;
    Ok(())
}

pub(crate) unsafe fn process(args: &mut sys::PJRT_DeviceDescription_ProcessIndex_Args) -> Result<()> {
    // SAFETY: the caller's description.
    args.process_index = unsafe { rank(args.device_description) }? as i32;
    Ok(())
}

pub(crate) unsafe fn kind(args: &mut sys::PJRT_DeviceDescription_Kind_Args) -> Result<()> {
    let kind = Job::get()?.topology.slice().generation().device_kind();
    (args.device_kind, args.device_kind_size) = (kind.as_ptr().cast(), kind.len());
    Ok(())
}

/// Each device's attributes in C form.
struct Attributes(Vec<Vec<sys::PJRT_NamedValue>>);

// SAFETY: the pointers lead to leaked values that never change.
unsafe impl Send for Attributes {}
// SAFETY: as above.
unsafe impl Sync for Attributes {}

pub(crate) unsafe fn attributes(args: &mut sys::PJRT_DeviceDescription_Attributes_Args) -> Result<()> {
    static ALL: OnceLock<Attributes> = OnceLock::new();
    let job = Job::get()?;
    let describe = |device: &tpu_dist_topology::Device| {
        let mut values = vec![
            ("coords", Value::Ints(device.coords.map(i64::from).into())),
            ("core_on_chip", Value::Int(device.core.into())),
        ];
        // As with libtpu, only a multi-slice job has this one.
        values.extend((job.topology.slices() > 1).then(|| ("slice_index", Value::Int(device.slice.into()))));
        values.leak().iter().map(|(name, value)| value.to_raw(name)).collect()
    };
    let all = ALL.get_or_init(|| Attributes(job.devices.iter().map(describe).collect()));
    // SAFETY: the caller's description.
    let own = &all.0[unsafe { rank(args.device_description) }?];
    (args.attributes, args.num_attributes) = (own.as_ptr(), own.len());
    Ok(())
}
