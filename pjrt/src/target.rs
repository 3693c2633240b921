//! Compiles for devices that this machine does not have.

use crate::proto::Message;
use crate::{CompileOptions, Device, Error, Plugin, Program, Value, call, raw_slice, sys, value};

/// A plugin's description of a slice. libtpu aborts on some modules, so use it in a child process.
pub struct Target {
    plugin: Plugin,
    raw: *mut sys::PJRT_TopologyDescription,
}

impl Plugin {
    /// Describes the slice `name`, such as `v5e:2x4`.
    pub fn target(self, name: &str, options: &[(&str, Value)]) -> Result<Target, Error> {
        let options = value::to_raw(options);
        // SAFETY: the name and the options outlive the call.
        let created = unsafe {
            call!(
                self,
                PJRT_TopologyDescription_Create,
                PJRT_TopologyDescription_Create_Args {
                    topology_name: name.as_ptr().cast(),
                    topology_name_size: name.len(),
                    create_options: options.as_ptr(),
                    num_options: options.len(),
                }
            )
        }?;
        Ok(Target { plugin: self, raw: created.topology })
    }
}

impl Target {
    /// The slice's devices, host by host.
    pub fn devices(&self) -> Result<Vec<Device>, Error> {
        // SAFETY: the topology is live, and owns the descriptions.
        unsafe {
            let all = call!(
                self.plugin,
                PJRT_TopologyDescription_GetDeviceDescriptions,
                PJRT_TopologyDescription_GetDeviceDescriptions_Args { topology: self.raw }
            )?;
            raw_slice(all.descriptions, all.num_descriptions)
                .iter()
                .map(|&raw| Device::read(self.plugin, raw))
                .collect()
        }
    }

    /// Compiles `program`, and gives the optimised and scheduled `HloModuleProto`.
    pub fn compile(&self, program: Program, options: &CompileOptions) -> Result<Message, Error> {
        let (plugin, program, options) = (self.plugin, program.to_raw(), options.encode());
        let (mut optimised, mut code) = (sys::PJRT_Program::new(), Vec::new());
        // SAFETY: the first query gives the size and the second fills `code`; the executable is destroyed once.
        let format = unsafe {
            let compiled = call!(
                plugin,
                PJRT_Compile,
                PJRT_Compile_Args {
                    topology: self.raw,
                    program: &program,
                    compile_options: options.as_ptr().cast(),
                    compile_options_size: options.len(),
                }
            )?;
            let query = |program: &mut sys::PJRT_Program| {
                call!(
                    plugin,
                    PJRT_Executable_OptimizedProgram,
                    PJRT_Executable_OptimizedProgram_Args {
                        executable: compiled.executable,
                        program: program
                    }
                )
            };
            let outcome = query(&mut optimised).and_then(|_| {
                code.resize(optimised.code_size, 0u8);
                optimised.code = code.as_mut_ptr().cast();
                query(&mut optimised)
            });
            let format = crate::plugin::text(optimised.format, optimised.format_size);
            call!(
                plugin,
                PJRT_Executable_Destroy,
                PJRT_Executable_Destroy_Args { executable: compiled.executable }
            )?;
            outcome.map(|_| format)
        }?;
        let module = Message::parse(&code)
            .and_then(|m| if format == "hlo_with_config" { m.message(1) } else { Ok(m) });
        module.map_err(|error| Error::Call {
            function: "PJRT_Executable_OptimizedProgram",
            message: error.to_string(),
        })
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        let _ = unsafe {
            call!(
                self.plugin,
                PJRT_TopologyDescription_Destroy,
                PJRT_TopologyDescription_Destroy_Args { topology: self.raw }
            )
        };
    }
}
