//! Compiles a module for the engine, by way of HLO if it holds collectives.

use std::fs;

use tpu_dist_pjrt::proto::Message;
use tpu_dist_pjrt::{CompileOptions, Program, Value, call, raw_slice, sys};

use crate::job::Job;
use crate::plan::Launch;
use crate::table::engine;
use crate::{Result, execute, rewrite};

/// A module with none of these words holds nothing to rewrite or refuse. Text, bytecode and HLO all spell
/// their operations' names out.
const WORDS: [&str; 8] = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "collective_",
    "partition_id",
    "replica_id",
    "tpu_custom_call",
];

/// `xla_cpu_experimental_ynn_fusion_type`. The core's default lists kinds of fusion that the engine is too old for.
const FUSION_TYPES: u32 = 422;

/// # Safety
/// `client` must be a live client of the engine.
unsafe fn on_engine(
    client: *mut sys::PJRT_Client,
    program: Program,
    options: &CompileOptions,
) -> Result<*mut sys::PJRT_LoadedExecutable> {
    let (program, options) = (program.to_raw(), options.encode());
    // SAFETY: the caller's promise; the program and the options outlive the call.
    let compiled = unsafe {
        call!(
            engine()?,
            PJRT_Client_Compile,
            PJRT_Client_Compile_Args {
                client: client,
                program: &program,
                compile_options: options.as_ptr().cast(),
                compile_options_size: options.len(),
            }
        )
    };
    Ok(compiled?.executable)
}

/// Has the engine translate StableHLO. It dumps the HLO before it touches it, even if the compile then fails.
///
/// # Safety
/// As for [`on_engine`].
unsafe fn to_hlo(
    client: *mut sys::PJRT_Client,
    program: Program,
    options: &CompileOptions,
) -> Result<Message> {
    let folder = tempfile::Builder::new().prefix("tpu-dist-hlo-").tempdir()?;
    let path = folder.path().to_str().ok_or("the temporary folder's name is not UTF-8")?;
    let options = options
        .clone()
        .with_flag("xla_dump_to", Value::Text(path.into()))
        .with_flag("xla_dump_hlo_as_proto", Value::Bool(true))
        .with_flag("xla_disable_all_hlo_passes", Value::Bool(true));
    // SAFETY: the caller's promise; the executable is ours to destroy.
    let outcome = unsafe {
        on_engine(client, program, &options).and_then(|unused| {
            Ok(call!(
                engine()?,
                PJRT_LoadedExecutable_Destroy,
                PJRT_LoadedExecutable_Destroy_Args { executable: unused }
            )?)
        })
    };
    for entry in fs::read_dir(folder.path())? {
        let path = entry?.path();
        if path.to_string_lossy().ends_with(".before_optimizations.hlo.pb") {
            return Ok(Message::parse(&fs::read(path)?)?.message(1)?);
        }
    }
    Err(outcome
        .err()
        .unwrap_or_else(|| format!("the engine wrote no HLO into {path}; is its disk full?").into()))
}

/// Replaces `PJRT_Client_Compile`, under its safety contract. The result is the same for every rank and runs on
/// any device, since a core may share serialised executables between processes.
pub(crate) unsafe fn compile(args: &mut sys::PJRT_Client_Compile_Args) -> Result<()> {
    // SAFETY: the caller's program and options.
    let (code, format, options) = unsafe {
        let program = &*args.program;
        let bytes = |data: *const std::ffi::c_char, len| raw_slice(data.cast::<u8>(), len);
        (
            bytes(program.code, program.code_size),
            bytes(program.format, program.format_size),
            bytes(args.compile_options, args.compile_options_size),
        )
    };
    let given = CompileOptions::parse(options)?;
    let options = given
        .clone()
        .portable()
        .without_debug_option(FUSION_TYPES)?
        // By default the engine's minimum and maximum may drop a NaN. StableHLO's keep it.
        .with_flag("xla_cpu_enable_fast_min_max", Value::Bool(false))
        .retain_flags(|name| !name.starts_with("xla_tpu_") && !name.starts_with("xla_jf_"))?;
    let mentions = |word: &&str| memchr::memmem::find(code, word.as_bytes()).is_some();
    // The engine crashes on this as it translates the module, just as libtpu does.
    if format == b"mlir" && mentions(&"ragged_all_to_all") && !mentions(&"channel_id") {
        return Err("a TPU refuses a ragged_all_to_all with no channel_id".into());
    }
    let module = match format {
        b"hlo" => Some(Message::parse(code)?),
        b"mlir" if WORDS.iter().any(mentions) => {
            // SAFETY: the caller's client.
            Some(unsafe { to_hlo(args.client, Program::Mlir(code), &options) }?)
        }
        b"mlir" => None,
        other => return Err(format!("unknown program format {:?}", String::from_utf8_lossy(other)).into()),
    };
    let rewritten =
        module.map(|module| rewrite::rewrite(module, &Launch::new(Job::get()?, &given)?)).transpose()?;
    let program = rewritten.as_deref().map_or(Program::Mlir(code), Program::Hlo);
    // SAFETY: the caller's client, then the executable that it gave.
    unsafe {
        args.executable = on_engine(args.client, program, &options)?;
        execute::adopt(args.executable)
    }
}
