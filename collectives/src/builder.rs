//! Writes StableHLO operations as text, keeping track of their types.

use std::fmt::Write;

use crate::forms::LANES;
use crate::{DType, Forms, ReplicaGroups, TensorType};

/// A parameter, or the result of an operation.
#[derive(Clone)]
pub(crate) struct Value {
    name: String,
    pub ty: TensorType,
}

fn mlir(ty: &TensorType) -> String {
    let dims: String = ty.shape.iter().map(|dim| format!("{dim}x")).collect();
    format!("tensor<{dims}{}>", ty.dtype.mlir())
}

fn list<T>(items: impl IntoIterator<Item = T>, show: impl Fn(T) -> String) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(", ")
}

fn array(items: &[usize]) -> String {
    match items {
        [] => "array<i64>".to_owned(),
        _ => format!("array<i64: {}>", list(items, usize::to_string)),
    }
}

/// The body of a reduction: one binary operation on scalars.
fn region(reducer: &str, dtype: DType) -> String {
    let s = mlir(&TensorType::new(dtype, []));
    format!(
        " ({{\n    ^bb0(%a: {s}, %b: {s}):\n      \
         %c = \"stablehlo.{reducer}\"(%a, %b) : ({s}, {s}) -> {s}\n      \
         \"stablehlo.return\"(%c) : ({s}) -> ()\n    }})"
    )
}

pub(crate) struct Builder<'a> {
    groups: &'a ReplicaGroups,
    parameters: Vec<Value>,
    body: String,
    values: usize,
    channels: usize,
}

impl<'a> Builder<'a> {
    pub fn new(groups: &'a ReplicaGroups) -> Self {
        Self { groups, parameters: Vec::new(), body: String::new(), values: 0, channels: 0 }
    }

    pub fn group_size(&self) -> usize {
        self.groups.group_size()
    }

    pub fn forms(&self) -> Forms {
        self.groups.forms()
    }

    pub fn parameter(&mut self, ty: TensorType) -> Value {
        let value = Value { name: format!("%arg{}", self.parameters.len()), ty };
        self.parameters.push(value.clone());
        value
    }

    /// Appends one operation in MLIR's generic form, which does not change between StableHLO versions.
    fn emit(&mut self, op: &str, operands: &[&Value], rest: &str, ty: TensorType) -> Value {
        let value = Value { name: format!("%{}", self.values), ty };
        self.values += 1;
        let (names, types) = (list(operands, |v| v.name.clone()), list(operands, |v| mlir(&v.ty)));
        let (name, result) = (&value.name, mlir(&value.ty));
        let _ = writeln!(self.body, "    {name} = \"stablehlo.{op}\"({names}){rest} : ({types}) -> {result}");
        value
    }

    /// A tensor of type `ty` with `literal` in every element, or else with the elements that it lists.
    pub fn splat(&mut self, literal: &str, ty: &TensorType) -> Value {
        self.emit("constant", &[], &format!(" {{value = dense<{literal}> : {}}}", mlir(ty)), ty.clone())
    }

    pub fn binary(&mut self, op: &str, left: &Value, right: &Value) -> Value {
        self.emit(op, &[left, right], "", left.ty.clone())
    }

    pub fn binary_with(&mut self, op: &str, left: &Value, literal: &str) -> Value {
        let right = self.splat(literal, &left.ty);
        self.binary(op, left, &right)
    }

    pub fn unary(&mut self, op: &str, x: &Value, ty: TensorType) -> Value {
        self.emit(op, &[x], "", ty)
    }

    fn unless_same(&mut self, op: &str, x: &Value, ty: TensorType) -> Value {
        if x.ty == ty { x.clone() } else { self.unary(op, x, ty) }
    }

    pub fn convert(&mut self, x: &Value, dtype: DType) -> Value {
        self.unless_same("convert", x, TensorType::new(dtype, x.ty.shape.clone()))
    }

    pub fn bitcast(&mut self, x: &Value, dtype: DType) -> Value {
        self.unless_same("bitcast_convert", x, TensorType::new(dtype, x.ty.shape.clone()))
    }

    pub fn reshape(&mut self, x: &Value, shape: &[usize]) -> Value {
        self.unless_same("reshape", x, TensorType::new(x.ty.dtype, shape))
    }

    pub fn spread(&mut self, scalar: &Value, shape: &[usize]) -> Value {
        let ty = TensorType::new(scalar.ty.dtype, shape);
        self.emit("broadcast_in_dim", &[scalar], " {broadcast_dimensions = array<i64>}", ty)
    }

    pub fn compare(&mut self, direction: &str, left: &Value, right: &Value) -> Value {
        let rest = format!(" {{comparison_direction = #stablehlo<comparison_direction {direction}>}}");
        self.emit("compare", &[left, right], &rest, TensorType::new(DType::Bool, left.ty.shape.clone()))
    }

    pub fn select(&mut self, condition: &Value, yes: &Value, no: &Value) -> Value {
        self.emit("select", &[condition, yes, no], "", yes.ty.clone())
    }

    pub fn concatenate(&mut self, parts: &[Value], dim: usize) -> Value {
        let mut ty = parts[0].ty.clone();
        ty.shape[dim] = parts.iter().map(|part| part.ty.shape[dim]).sum();
        self.emit(
            "concatenate",
            &parts.iter().collect::<Vec<_>>(),
            &format!(" {{dimension = {dim} : i64}}"),
            ty,
        )
    }

    pub fn slice(&mut self, x: &Value, dim: usize, start: usize, len: usize) -> Value {
        let rank = x.ty.shape.len();
        let (mut starts, mut limits, mut ty) = (vec![0; rank], x.ty.shape.clone(), x.ty.clone());
        (starts[dim], limits[dim], ty.shape[dim]) = (start, start + len, len);
        let (starts, limits, strides) = (array(&starts), array(&limits), array(&vec![1; rank]));
        let rest = format!(" {{start_indices = {starts}, limit_indices = {limits}, strides = {strides}}}");
        self.emit("slice", &[x], &rest, ty)
    }

    /// `x`, with zeros at the end of dimension `dim` to make it `len` long.
    pub fn pad(&mut self, x: &Value, dim: usize, len: usize) -> Value {
        let (none, mut ty) = (vec![0; x.ty.shape.len()], x.ty.clone());
        let mut added = none.clone();
        (added[dim], ty.shape[dim]) = (len - ty.shape[dim], len);
        let zero = if ty.dtype == DType::Bool {
            "false"
        } else if ty.dtype.is_float() {
            "0.0"
        } else {
            "0"
        };
        let zero = self.splat(zero, &TensorType::new(ty.dtype, []));
        let (none, added) = (array(&none), array(&added));
        let rest =
            format!(" {{edge_padding_low = {none}, edge_padding_high = {added}, interior_padding = {none}}}");
        self.emit("pad", &[x, &zero], &rest, ty)
    }

    /// `x`, with its block `order[i]` as block `i`. It is one operation however many blocks there are.
    fn reorder_blocks(&mut self, x: &Value, order: &[usize]) -> Value {
        let block = match self.block_of(x).shape[..] {
            // Unlike a row for each block, this shape has the layout of a flat tensor.
            [count] if count.is_multiple_of(LANES) => vec![count / LANES, LANES],
            [1, ref rest @ ..] => rest.to_vec(),
            ref shape => shape.to_vec(),
        };
        let blocks = self.reshape(x, &[&[order.len()], &block[..]].concat());
        let indices = self.splat(&format!("{order:?}"), &TensorType::new(DType::I32, [order.len()]));
        let rest = format!(
            " {{dimension_numbers = #stablehlo.gather<offset_dims = {:?}, collapsed_slice_dims = [0], \
             start_index_map = [0], index_vector_dim = 1>, slice_sizes = {}}}",
            (1..=block.len()).collect::<Vec<_>>(),
            array(&[&[1], &block[..]].concat()),
        );
        let reordered = self.emit("gather", &[&blocks, &indices], &rest, blocks.ty.clone());
        self.reshape(&reordered, &x.ty.shape)
    }

    /// Block `index` of `x`, where `index` is a scalar known only at run time.
    pub fn block_at(&mut self, x: &Value, index: &Value) -> Value {
        self.rows_at(x, index, self.block_of(x).shape[0])
    }

    /// The same for blocks of `rows`. One that would pass the end of `x` starts earlier.
    pub fn rows_at(&mut self, x: &Value, index: &Value, rows: usize) -> Value {
        let start = self.binary_with("multiply", index, &rows.to_string());
        self.rows_from(x, &start, rows)
    }

    /// So many `rows` of `x`, from the row that the scalar `start` gives.
    pub fn rows_from(&mut self, x: &Value, start: &Value, rows: usize) -> Value {
        let mut ty = x.ty.clone();
        ty.shape[0] = rows;
        let zero = self.splat("0", &start.ty);
        let mut operands = vec![x, start];
        operands.resize(1 + ty.shape.len(), &zero);
        self.emit("dynamic_slice", &operands, &format!(" {{slice_sizes = {}}}", array(&ty.shape)), ty)
    }

    /// `x`, with `rows` in place of its own from row `start` on.
    pub fn put_rows(&mut self, x: &Value, rows: &Value, start: &Value) -> Value {
        let zero = self.splat("0", &start.ty);
        let mut operands = vec![x, rows, start];
        operands.resize(2 + x.ty.shape.len(), &zero);
        self.emit("dynamic_update_slice", &operands, "", x.ty.clone())
    }

    /// Reduces the blocks of `x` to one. `identity` is the literal that `reducer` leaves alone.
    pub fn reduce_blocks(&mut self, x: &Value, reducer: &str, identity: &str) -> Value {
        let ty = self.block_of(x);
        let blocks = self.reshape(x, &[&[self.group_size()], &ty.shape[..]].concat());
        let identity = self.splat(identity, &TensorType::new(ty.dtype, []));
        let rest = format!("{} {{dimensions = array<i64: 0>}}", region(reducer, ty.dtype));
        self.emit("reduce", &[&blocks, &identity], &rest, ty)
    }

    fn block_of(&self, x: &Value) -> TensorType {
        let mut ty = x.ty.clone();
        ty.shape[0] /= self.group_size();
        ty
    }

    /// Appends a collective along the first dimension. With a channel, the groups count partitions.
    fn collective(
        &mut self,
        op: &str,
        x: &Value,
        reducer: Option<&str>,
        extra: &str,
        ty: TensorType,
    ) -> Value {
        self.channels += 1;
        // Nothing is known of an all-to-all's order, and its blocks would have to be moved on both sides.
        let order = self.groups.by_id().filter(|_| op != "all_to_all");
        let region = reducer.map_or(String::new(), |reducer| region(reducer, x.ty.dtype));
        let rest = format!(
            "{region} {{channel_handle = #stablehlo.channel_handle<handle = {}, type = 0>, {}, {extra}}}",
            self.channels,
            self.replica_groups(order),
        );
        self.emit(op, &[x], &rest, ty)
    }

    pub fn all_reduce(&mut self, x: &Value, reducer: &str) -> Value {
        self.collective("all_reduce", x, Some(reducer), "use_global_device_ids", x.ty.clone())
    }

    pub fn reduce_scatter(&mut self, x: &Value, reducer: &str) -> Value {
        let extra = "scatter_dimension = 0 : i64, use_global_device_ids";
        let listed = self.groups.by_id().map(|members| self.reorder_blocks(x, members));
        self.collective(
            "reduce_scatter",
            listed.as_ref().unwrap_or(x),
            Some(reducer),
            extra,
            self.block_of(x),
        )
    }

    pub fn all_gather(&mut self, x: &Value) -> Value {
        let mut ty = x.ty.clone();
        ty.shape[0] *= self.group_size();
        let listed =
            self.collective("all_gather", x, None, "all_gather_dim = 0 : i64, use_global_device_ids", ty);
        let Some(members) = self.groups.by_id() else { return listed };
        let mut places: Vec<usize> = (0..members.len()).collect();
        places.sort_by_key(|&place| members[place]);
        self.reorder_blocks(&listed, &places)
    }

    pub fn all_to_all(&mut self, x: &Value) -> Value {
        let count = self.group_size();
        let extra =
            format!("concat_dimension = 0 : i64, split_count = {count} : i64, split_dimension = 0 : i64");
        self.collective("all_to_all", x, None, &extra, x.ty.clone())
    }

    /// In each group, member `i` sends to member `targets[i]`.
    pub fn collective_permute(&mut self, x: &Value, targets: &[usize]) -> Value {
        self.channels += 1;
        let pairs = |group: &Vec<u32>| {
            group.iter().zip(targets).map(|(&from, &to)| [from, group[to]]).collect::<Vec<_>>()
        };
        let pairs: Vec<_> = self.groups.groups().iter().flat_map(pairs).collect();
        let rest = format!(
            " {{channel_handle = #stablehlo.channel_handle<handle = {}, type = 0>, \
             source_target_pairs = dense<{pairs:?}> : tensor<{}x2xi64>}}",
            self.channels,
            pairs.len(),
        );
        self.emit("collective_permute", &[x], &rest, x.ty.clone())
    }

    /// XLA's custom call, whose operands are the input, the output's first value, and four tables.
    pub fn ragged_all_to_all(&mut self, operands: &[&Value]) -> Value {
        self.channels += 1;
        let rest = format!(
            " {{call_target_name = \"ragged_all_to_all\", api_version = 4 : i32, \
             backend_config = {{channel_id = {} : i64, {}}}}}",
            self.channels,
            self.replica_groups(None),
        );
        self.emit("custom_call", operands, &rest, operands[1].ty.clone())
    }

    /// With an `order`, each group lists its members in that.
    fn replica_groups(&self, order: Option<&[usize]>) -> String {
        let listed = |group: &Vec<u32>| match order {
            Some(members) => members.iter().map(|&member| group[member]).collect(),
            None => group.clone(),
        };
        let groups: Vec<Vec<u32>> = self.groups.groups().iter().map(listed).collect();
        format!("replica_groups = dense<{groups:?}> : tensor<{}x{}xi64>", groups.len(), self.group_size())
    }

    pub fn finish(self, name: &str, results: &[Value]) -> String {
        let parameters = list(&self.parameters, |v| format!("{}: {}", v.name, mlir(&v.ty)));
        let (names, types) = (list(results, |v| v.name.clone()), list(results, |v| mlir(&v.ty)));
        let body = self.body;
        format!(
            "module @tpu_dist_{name} {{\n  func.func public @main({parameters}) -> ({types}) {{\n\
             {body}    return {names} : {types}\n  }}\n}}\n"
        )
    }
}
