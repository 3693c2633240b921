//! What becomes of the TPU variables that the user has set.

use tpu_dist_settings::{Env, MEGASCALE_PORT, vars};

use super::devices::Devices;
use super::size::Size;
use crate::endpoint::Endpoint;

/// On a virtual slice the user's TPU variables describe other hardware, and in an elastic job other hosts.
pub fn keeps_users_variables(devices: &Devices, size: Size) -> bool {
    !devices.is_virtual && size.min == size.max
}

/// Tells the user if the port in their `MEGASCALE_COORDINATOR_ADDRESS` is replaced.
pub fn note_megascale_port(env: &Env, devices: &Devices, size: Size, notes: &mut Vec<String>) {
    let is_used =
        devices.slice.is_some() && size.max > devices.slice_hosts() && keeps_users_variables(devices, size);
    let address = env.text(vars::MEGASCALE_COORDINATOR_ADDRESS).filter(|_| is_used);
    if let Some(Ok(Endpoint { port, .. })) = address.map(|address| Endpoint::parse(address, MEGASCALE_PORT))
        && port != MEGASCALE_PORT
    {
        notes.push(format!(
            "torch-tpu's MegaScale coordinator always listens on port {MEGASCALE_PORT}, so workers get that \
             in place of port {port} in MEGASCALE_COORDINATOR_ADDRESS"
        ));
    }
}
