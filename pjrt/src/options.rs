//! What a compile takes: a program, and XLA's `CompileOptionsProto`.

use tpu_dist_collectives::DeviceId;

use crate::proto::{Malformed, Message};
use crate::{Value, sys};

// Fields of CompileOptionsProto.
const ARGUMENT_LAYOUTS: u32 = 1;
const BUILD: u32 = 3;
const PORTABLE: u32 = 4;
const OVERRIDES: u32 = 7;
// Fields of ExecutableBuildOptionsProto.
const DEVICE_ORDINAL: u32 = 1;
const DEBUG_OPTIONS: u32 = 3;
const REPLICAS: u32 = 4;
const PARTITIONS: u32 = 5;
const SPMD: u32 = 6;
const AUTO_SPMD: u32 = 7;
const ASSIGNMENT: u32 = 9;
const SHARDY: u32 = 19;

/// Code to compile.
#[derive(Clone, Copy)]
pub enum Program<'a> {
    /// StableHLO, as text or bytecode.
    Mlir(&'a [u8]),
    /// A serialised `HloModuleProto`.
    Hlo(&'a [u8]),
}

impl Program<'_> {
    /// The C form, which points into `self`.
    pub fn to_raw(self) -> sys::PJRT_Program {
        let (code, format) = match self {
            Self::Mlir(code) => (code, "mlir"),
            Self::Hlo(code) => (code, "hlo"),
        };
        let mut raw = sys::PJRT_Program::new();
        (raw.code, raw.code_size) = (code.as_ptr().cast_mut().cast(), code.len());
        (raw.format, raw.format_size) = (format.as_ptr().cast(), format.len());
        raw
    }
}

/// A `DeviceAssignmentProto` of one replica.
fn assignment(devices: &[DeviceId]) -> Message {
    let mut assignment = Message::default();
    assignment.set_int(1, 1).set_int(2, devices.len() as u64);
    for device in devices {
        assignment.push(3, Message::default().set_int(1, device.0.into()));
    }
    assignment
}

/// Options for one compile.
#[derive(Clone, Debug)]
pub struct CompileOptions {
    outer: Message,
    build: Message,
}

impl CompileOptions {
    /// One replica with a partition on each of `devices`, as torch-tpu compiles.
    pub fn spmd(devices: &[DeviceId]) -> Self {
        let mut build = Message::default();
        build
            .set_int(DEVICE_ORDINAL, -1i64 as u64)
            .set_int(REPLICAS, 1)
            .set_int(PARTITIONS, devices.len() as u64);
        build.set_int(SPMD, 1).set_int(SHARDY, 1).push(ASSIGNMENT, &assignment(devices));
        Self { outer: Message::default(), build }
    }

    /// Reads the options that a client sent.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let outer = Message::parse(bytes)?;
        Ok(Self { build: outer.message(BUILD)?, outer })
    }

    /// The wire form.
    pub fn encode(&self) -> Vec<u8> {
        self.outer.clone().set_messages(BUILD, [&self.build]).encode()
    }

    /// The numbers of replicas and of partitions.
    pub fn grid(&self) -> (usize, usize) {
        (self.build.int(REPLICAS).max(1) as usize, self.build.int(PARTITIONS).max(1) as usize)
    }

    /// Whether XLA's SPMD partitioner runs.
    pub fn is_spmd(&self) -> bool {
        self.build.int(SPMD) != 0
    }

    /// The assigned devices, replica by replica; empty when the plugin is to choose.
    pub fn devices(&self) -> Result<Vec<DeviceId>, Malformed> {
        let columns = self.build.message(ASSIGNMENT)?.messages(3)?;
        let columns = columns.iter().map(|column| column.ints(1)).collect::<Result<Vec<_>, _>>()?;
        let replicas = columns.first().map_or(0, Vec::len);
        let ids = (0..replicas).flat_map(|replica| columns.iter().map(move |column| column.get(replica)));
        ids.map(|id| id.map(|&id| DeviceId(id as u32)).ok_or(Malformed)).collect()
    }

    /// The same options for one device, which is chosen at each run.
    pub fn portable(mut self) -> Self {
        self.build.clear(&[SPMD, AUTO_SPMD, SHARDY, ASSIGNMENT]).set_int(REPLICAS, 1).set_int(PARTITIONS, 1);
        self.outer.set_int(PORTABLE, 1);
        self
    }

    /// Options that XLA's CPU compiler refuses before its first pass: two partitions, and no partitioner.
    pub fn without_passes(mut self) -> Self {
        self.outer.clear(&[PORTABLE]);
        self.build
            .clear(&[SPMD, ASSIGNMENT])
            .set_int(PARTITIONS, 2)
            .push(ASSIGNMENT, &assignment(&[DeviceId(0); 2]));
        self
    }

    /// Fixes the arguments' layouts to those of these `ShapeProto`s.
    pub fn with_argument_layouts(mut self, shapes: &[Message]) -> Self {
        self.outer.set_messages(ARGUMENT_LAYOUTS, shapes);
        self
    }

    /// Sets one of XLA's flags for this compile.
    pub fn with_flag(mut self, name: &str, value: Value) -> Self {
        let mut setting = Message::default();
        match value {
            Value::Text(text) => setting.set_bytes(1, text),
            Value::Bool(switch) => setting.set_int(2, switch.into()),
            Value::Int(number) => setting.set_int(3, number as u64),
            // XLA parses a string by the flag's own type.
            Value::Float(number) => setting.set_bytes(1, number.to_string()),
            Value::Ints(list) => {
                setting.set_bytes(1, list.iter().map(i64::to_string).collect::<Vec<_>>().join(","))
            }
        };
        self.outer.push(OVERRIDES, Message::default().set_bytes(1, name).push(2, &setting));
        self
    }

    /// Drops one field of XLA's `DebugOptions`, by its number.
    pub fn without_debug_option(mut self, field: u32) -> Result<Self, Malformed> {
        if !self.build.bytes(DEBUG_OPTIONS).is_empty() {
            let mut debug = self.build.message(DEBUG_OPTIONS)?;
            self.build.set_messages(DEBUG_OPTIONS, [&*debug.clear(&[field])]);
        }
        Ok(self)
    }

    /// Drops the flags whose names `keep` rejects.
    pub fn retain_flags(mut self, keep: impl Fn(&str) -> bool) -> Result<Self, Malformed> {
        let flags = self.outer.messages(OVERRIDES)?;
        self.outer.set_messages(OVERRIDES, flags.iter().filter(|flag| keep(flag.text(1))));
        Ok(self)
    }
}
