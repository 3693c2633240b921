//! StableHLO that our own lowering never writes.

pub const CHANNEL: &str = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>";

/// A module whose parameters are `%p0`, `%p1` and so on, and whose results are `%r0`, `%r1` and so on.
pub fn module(parameters: &[&str], results: &[&str], body: &str) -> String {
    let list = |types: &[&str], show: &dyn Fn(usize, &str) -> String| {
        types.iter().enumerate().map(|(index, ty)| show(index, ty)).collect::<Vec<_>>().join(", ")
    };
    let parameters = list(parameters, &|index, ty| format!("%p{index}: tensor<{ty}>"));
    let (names, types) =
        (list(results, &|index, _| format!("%r{index}")), list(results, &|_, ty| format!("tensor<{ty}>")));
    format!(
        "module @test {{ func.func public @main({parameters}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}} }}"
    )
}

/// A module of one operation. `rest` is its region and attributes.
pub fn one(op: &str, rest: &str, from: &str, to: &str) -> String {
    module(&[from], &[to], &format!("%r0 = {}", apply(op, "%p0", rest, from, to)))
}

pub fn apply(op: &str, operand: &str, rest: &str, from: &str, to: &str) -> String {
    format!("\"stablehlo.{op}\"({operand}) {rest} : (tensor<{from}>) -> tensor<{to}>\n")
}

pub fn reducer(op: &str, element: &str) -> String {
    let ty = format!("tensor<{element}>");
    format!(
        "({{ ^bb0(%a: {ty}, %b: {ty}):\n %c = stablehlo.{op} %a, %b : {ty}\n stablehlo.return %c : {ty} }})"
    )
}

pub fn table<const N: usize>(rows: &[[i32; N]]) -> String {
    format!("dense<{rows:?}> : tensor<{}x{N}xi64>", rows.len())
}

/// Attributes for groups that count partitions.
pub fn groups<const N: usize>(rows: &[[i32; N]]) -> String {
    format!("{CHANNEL}, replica_groups = {}", table(rows))
}

/// An all_reduce's region and attributes, in the mode that torch-tpu uses.
pub fn sum_over<const N: usize>(rows: &[[i32; N]]) -> String {
    format!("{} {{{}, use_global_device_ids}}", reducer("add", "i32"), groups(rows))
}

/// Its parameters are the input, the output's first value, and the four tables.
pub fn ragged<const N: usize>(rows: &[[i32; N]], input: &str, output: &str, channel: &str) -> String {
    let index = format!("{N}xi32");
    let types = [input, output, &index, &index, &index, &index];
    let body = format!(
        "%r0 = stablehlo.custom_call @ragged_all_to_all(%p0, %p1, %p2, %p3, %p4, %p5) {{api_version = 4 : i32, \
         backend_config = {{{channel} replica_groups = {}}}}} : ({}) -> tensor<{output}>",
        table(rows),
        types.map(|ty| format!("tensor<{ty}>")).join(", "),
    );
    module(&types, &[output], &body)
}
