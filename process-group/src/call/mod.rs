//! A collective as one rank asks for it: its checks, and what the other ranks must agree with.

pub mod packing;
pub mod splits;
pub mod uneven;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tpu_dist_collectives::{DType, GroupRank, ReduceOp};

use crate::error::{Error, Result};

/// An operation of `torch.distributed`, with its reduction and its root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Every member gets the reduction.
    AllReduce(ReduceOp),
    /// The root gets the reduction.
    Reduce(ReduceOp, GroupRank),
    /// Every member gets the root's tensor.
    Broadcast(GroupRank),
    /// Every member gets every tensor.
    AllGather,
    /// The root gets every tensor.
    Gather(GroupRank),
    /// Each member gets its part of the root's tensors.
    Scatter(GroupRank),
    /// Each member gets the reduction of its parts.
    ReduceScatter(ReduceOp),
    /// Each member gets its part of everyone's tensors.
    AllToAll,
    /// Ends when every member has called it.
    Barrier,
}

impl Kind {
    /// PyTorch's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Reduce(..) => "reduce",
            Self::Broadcast(_) => "broadcast",
            Self::AllGather => "all_gather",
            Self::Gather(_) => "gather",
            Self::Scatter(_) => "scatter",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Barrier => "barrier",
        }
    }

    /// Its reduction, if it has one.
    pub fn op(self) -> Option<ReduceOp> {
        if let Self::AllReduce(op) | Self::Reduce(op, _) | Self::ReduceScatter(op) = self {
            Some(op)
        } else {
            None
        }
    }

    pub(crate) fn root(self) -> Option<GroupRank> {
        if let Self::Reduce(_, root) | Self::Broadcast(root) | Self::Gather(root) | Self::Scatter(root) = self
        {
            Some(root)
        } else {
            None
        }
    }

    /// Whether a member knows only its own sizes, so that the members must exchange them first.
    pub(crate) fn is_ragged(self) -> bool {
        matches!(self, Self::Gather(_) | Self::Scatter(_) | Self::AllToAll)
    }

    /// How many parts member `me` of `size` gives, and how many it gets.
    fn parts(self, me: GroupRank, size: usize) -> (usize, usize) {
        let at_root = |parts| if self.root() == Some(me) { parts } else { 0 };
        match self {
            Self::AllReduce(_) | Self::Broadcast(_) | Self::Barrier => (1, 1),
            Self::Reduce(..) => (1, at_root(1)),
            Self::AllGather => (1, size),
            Self::Gather(_) => (1, at_root(size)),
            Self::Scatter(_) => (at_root(size), 1),
            Self::ReduceScatter(_) => (size, 1),
            Self::AllToAll => (size, size),
        }
    }
}

/// The shapes of what a member gives, or gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tensors {
    /// One tensor. Where each member has a part, the parts are equal and consecutive.
    One(Vec<usize>),
    /// One tensor, and how many of its rows belong to each member.
    Split(Vec<usize>, Vec<usize>),
    /// A tensor for each member; or none, on a member that is not the root.
    List(Vec<Vec<usize>>),
}

pub(crate) fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

impl Tensors {
    /// The number of elements in each of `parts` parts.
    fn counts(&self, parts: usize) -> std::result::Result<Vec<usize>, String> {
        match self {
            _ if parts == 0 => Ok(Vec::new()),
            Self::One(shape) if count(shape).is_multiple_of(parts) => Ok(vec![count(shape) / parts; parts]),
            Self::One(shape) => Err(format!("of shape {shape:?} does not divide among {parts} ranks")),
            Self::List(shapes) if shapes.len() == parts => {
                Ok(shapes.iter().map(|shape| count(shape)).collect())
            }
            Self::List(shapes) => Err(format!("list has {} tensors, but needs {parts}", shapes.len())),
            Self::Split(_, rows) if rows.len() != parts => {
                Err(format!("has {} split sizes, but the group has {parts} ranks", rows.len()))
            }
            Self::Split(shape, rows) => {
                match (shape.first(), rows.iter().try_fold(0usize, |sum, &rows| sum.checked_add(rows))) {
                    (Some(&first), Some(sum)) if first == sum => {
                        Ok(rows.iter().map(|rows| rows * count(&shape[1..])).collect())
                    }
                    _ => {
                        Err(format!("split sizes {rows:?} do not add up to the first dimension of {shape:?}"))
                    }
                }
            }
        }
    }

    /// How many separate tensors there are.
    pub(crate) fn len(&self) -> usize {
        if let Self::List(shapes) = self { shapes.len() } else { 1 }
    }

    /// The shapes, if they are not all the same.
    pub(crate) fn uneven(&self) -> Option<&[Vec<usize>]> {
        if let Self::List(shapes) = self {
            shapes.iter().any(|shape| *shape != shapes[0]).then_some(shapes)
        } else {
            None
        }
    }

    /// The shape of the first tensor.
    pub(crate) fn first(&self) -> &[usize] {
        match self {
            Self::One(shape) | Self::Split(shape, _) => shape,
            Self::List(shapes) => shapes.first().map_or(&[], |shape| shape),
        }
    }
}

impl fmt::Display for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(shape) => write!(f, "{shape:?}"),
            Self::Split(shape, rows) => write!(f, "{shape:?} split {rows:?}"),
            Self::List(shapes) => write!(f, "{shapes:?}"),
        }
    }
}

/// One input and its output. A coalesced call has several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    /// The element type of both.
    pub dtype: DType,
    /// What this member gives.
    pub input: Tensors,
    /// What it gets.
    pub output: Tensors,
}

/// One collective.
#[derive(Clone, Debug)]
pub struct Call {
    /// The operation.
    pub kind: Kind,
    /// The tensors; none for a barrier.
    pub items: Vec<Item>,
    /// This member's factor for [`ReduceOp::PremulSum`].
    pub factor: f64,
    /// Replaces the group's timeout.
    pub timeout: Option<Duration>,
    /// Where the user made the call, such as `train.py:88`.
    pub site: Arc<str>,
}

impl Call {
    /// A call with the group's timeout, made at the caller's source line.
    #[track_caller]
    pub fn new(kind: Kind, items: Vec<Item>) -> Self {
        let caller = std::panic::Location::caller();
        Self {
            kind,
            items,
            factor: 1.0,
            timeout: None,
            site: format!("{}:{}", caller.file(), caller.line()).into(),
        }
    }

    /// The reduction of one tensor.
    #[track_caller]
    pub fn all_reduce(dtype: DType, shape: &[usize], op: ReduceOp) -> Self {
        Self::new(
            Kind::AllReduce(op),
            vec![Item { dtype, input: Tensors::One(shape.into()), output: Tensors::One(shape.into()) }],
        )
    }
}

/// The elements in each part that a member gives and gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Counts {
    pub given: Vec<usize>,
    pub taken: Vec<usize>,
}

/// A call whose arguments suit its group.
pub(crate) struct Checked {
    pub call: Call,
    pub counts: Vec<Counts>,
    pub on_device: bool,
    /// Equal on members whose calls agree, as far as that can be known without their sizes.
    pub digest: u128,
    /// What a flight record keeps of it, if it has many parts.
    pub text: OnceLock<Arc<str>>,
}

/// Collects bytes for [`digest`].
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.0)
    }
}

/// A hash that is the same in every process of one build, and never zero.
pub(crate) fn digest(value: impl Hash) -> u128 {
    let mut bytes = Bytes(Vec::with_capacity(128));
    value.hash(&mut bytes);
    xxhash_rust::xxh3::xxh3_128(&bytes.0) | 1
}

impl Hash for Checked {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.call.kind, self.on_device).hash(state);
        for item in &self.call.items {
            item.dtype.hash(state);
            let (own, all) = self.sides(item);
            match all.uneven() {
                _ if self.call.kind.is_ragged() => {}
                Some(shapes) => (true, shapes).hash(state),
                None => (false, own.first()).hash(state),
            }
        }
    }
}

impl Checked {
    pub fn new(call: Call, me: GroupRank, size: usize, on_device: bool) -> Result<Self> {
        let (kind, name) = (call.kind, call.kind.name());
        let invalid = |reason: String| Error::Invalid(format!("{name}: {reason}"));
        if let Some(root) = kind.root().filter(|root| root.index() >= size) {
            return Err(invalid(format!(
                "the root, {}, is outside the group of {size} ranks",
                root.0 as i32
            )));
        }
        if call.items.is_empty() != (kind == Kind::Barrier) || kind.is_ragged() && call.items.len() > 1 {
            return Err(invalid(format!("cannot take {} tensors", call.items.len())));
        }
        let (gives, takes) = kind.parts(me, size);
        let check = |item: &Item| {
            kind.op()
                .map(|op| op.resolve(item.dtype))
                .transpose()
                .map_err(|error| invalid(error.to_string()))?;
            let given = item.input.counts(gives).map_err(|reason| invalid(format!("the input {reason}")))?;
            let taken =
                item.output.counts(takes).map_err(|reason| invalid(format!("the output {reason}")))?;
            let own = |counts: &[usize]| counts.get(me.index()).or(counts.first()).copied();
            if own(&given).zip(own(&taken)).is_some_and(|(given, taken)| given != taken)
                && !(kind == Kind::AllToAll && size > 1)
            {
                return Err(invalid(format!(
                    "an input of {} does not fit an output of {} on {size} ranks",
                    item.input, item.output
                )));
            }
            Ok(Counts { given, taken })
        };
        let counts = call.items.iter().map(check).collect::<Result<_>>()?;
        let mut checked = Self { call, counts, on_device, digest: 0, text: OnceLock::new() };
        checked.digest = digest(&checked);
        Ok(checked)
    }

    /// How many parts it gives and takes, in all.
    pub fn parts(&self) -> usize {
        self.counts.iter().map(|counts| counts.given.len() + counts.taken.len()).sum()
    }

    /// The side of `item` that holds this member's part alone, then the other.
    pub fn sides<'a>(&self, item: &'a Item) -> (&'a Tensors, &'a Tensors) {
        match self.call.kind {
            Kind::ReduceScatter(_) | Kind::Scatter(_) => (&item.output, &item.input),
            _ => (&item.input, &item.output),
        }
    }
}

/// The most items that a description lists.
const SHOWN_ITEMS: usize = 4;

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Call { kind, items, .. } = &self.call;
        f.write_str(kind.name())?;
        kind.op().map_or(Ok(()), |op| write!(f, " {op}"))?;
        for item in items.iter().take(SHOWN_ITEMS) {
            let (own, all) = self.sides(item);
            write!(f, " {}{own}", item.dtype)?;
            if *kind == Kind::AllToAll || all.uneven().is_some() || kind.is_ragged() && all.len() > 0 {
                write!(f, " {} {all}", if std::ptr::eq(own, &item.input) { "into" } else { "from" })?;
            }
        }
        if items.len() > SHOWN_ITEMS {
            write!(f, " and {} more (digest {:08x})", items.len() - SHOWN_ITEMS, self.digest as u32)?;
        }
        kind.root().map_or(Ok(()), |root| write!(f, " root {root}"))?;
        f.write_str(if self.on_device { " on tpu" } else { "" })
    }
}
