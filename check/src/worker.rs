//! The child process, which holds libtpu.

use std::error::Error;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::sys::resource::{Resource, setrlimit};
use tpu_dist_collectives::DeviceId;
use tpu_dist_pjrt::{CompileOptions, Plugin, Program, Target, Value};
use tpu_dist_topology::{Generation, Slice, Topology};

use crate::wire::{Greeting, receive, send};
use crate::{Schedule, Verdict};

/// Answers the [`Compiler`](crate::Compiler) that started this process, until it hangs up.
///
/// They talk over a socket that stands in for standard input, since libtpu writes to the other two streams.
pub fn serve() -> io::Result<()> {
    // Aborts are expected here, and a core dump of libtpu is huge.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let opened = open(receive(&socket)?).map_err(|error| error.to_string());
    send(&socket, &opened.as_ref().map(drop))?;
    let Ok((target, options)) = opened else { return Ok(()) };
    while let Ok(code) = receive::<Vec<u8>>(&socket) {
        let verdict = match target.compile(Program::Mlir(&code), &options) {
            Ok(module) => Verdict::Accepted(Schedule::read(&module).map_err(io::Error::other)?),
            Err(tpu_dist_pjrt::Error::Call { message, .. }) => Verdict::Refused(message),
            Err(other) => return Err(io::Error::other(other)),
        };
        send(&socket, &verdict)?;
    }
    Ok(())
}

fn open(greeting: Greeting) -> Result<(Target, CompileOptions), Box<dyn Error>> {
    let topology = Topology::new(greeting.slice.parse()?, greeting.slices)?;
    let slice: Slice = topology.slice();
    let ints = |values: [u32; 3]| Value::Ints(values.map(i64::from).into());
    let mut options =
        vec![("wrap", ints(slice.wrap().map(u32::from))), ("chips_per_host_bounds", ints(slice.host_dims()))];
    if matches!(slice.generation(), Generation::V4 | Generation::V5p) {
        options.push(("chip_config_name", Value::Text("megacore".into())));
    }
    if topology.slices() > 1 {
        options.push(("num_slices", Value::Int(topology.slices().into())));
    }
    let target = Plugin::load(greeting.libtpu)?.target(&greeting.slice, &options)?;

    let ids: Vec<_> = topology.devices().iter().map(|device| DeviceId(device.id)).collect();
    let described: Vec<_> = target.devices()?.iter().map(|device| device.id).collect();
    if described != ids {
        return Err(format!("it lists the devices {described:?}, not {ids:?}").into());
    }
    let with_flag = |options: CompileOptions, (name, value): &(String, String)| {
        options.with_flag(name, Value::Text(value.clone()))
    };
    Ok((target, greeting.flags.iter().fold(CompileOptions::spmd(&ids), with_flag)))
}
