//! Slice names as people type them.

use std::str::FromStr;

use crate::{Error, Generation, Slice};

/// No valid name comes near this many bytes.
const MAX_NAME: usize = 64;

pub(crate) fn unknown(text: &str) -> Error {
    Error::UnknownName(text.chars().take(MAX_NAME).collect())
}

/// Accepts `v5e:2x4`, `v5p:4x4x8_twisted`, `v5e 4,4,1` and Cloud names such as `v6e-8`, in any letter case.
impl FromStr for Slice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_NAME {
            return Err(unknown(text));
        }
        let name = text.trim();
        let (generation, separator, rest) = name
            .rmatch_indices([':', '-', ' ', '=', '_'])
            .find_map(|(at, separator)| Some((name[..at].parse().ok()?, separator, name[at + 1..].trim())))
            .ok_or_else(|| unknown(text))?;
        let (numbers, twisted) = numbers(rest).ok_or_else(|| unknown(text))?;
        match numbers[..] {
            [size] if separator == "-" => Slice::new(generation, cloud_dims(generation, size)?, twisted),
            [_] => Err(unknown(text)),
            _ => from_numbers(generation, &numbers, twisted),
        }
    }
}

impl Slice {
    /// A slice from a shape that comes without its generation: GKE's `4x4` or torch-tpu's `2,2,1,2`.
    pub fn with_shape(generation: Generation, shape: &str) -> Result<Self, Error> {
        let (numbers, twisted) = numbers(shape).ok_or_else(|| unknown(&format!("{generation}:{shape}")))?;
        from_numbers(generation, &numbers, twisted)
    }
}

/// The numbers in a shape, and whether it ends in "twisted". One too large for `u32` saturates.
fn numbers(shape: &str) -> Option<(Vec<u32>, bool)> {
    if shape.len() > MAX_NAME {
        return None;
    }
    let lower = shape.trim().to_ascii_lowercase();
    let plain = lower.strip_suffix("twisted").map(|plain| plain.trim_end_matches(['_', '-', ' ']));
    let numbers = plain.unwrap_or(&lower).split(['x', ',', '×', '*']).map(str::trim).map(|part| {
        let digits = !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        digits.then(|| part.parse().unwrap_or(u32::MAX))
    });
    Some((numbers.collect::<Option<_>>()?, plain.is_some()))
}

fn from_numbers(generation: Generation, numbers: &[u32], twisted: bool) -> Result<Slice, Error> {
    let dims = match *numbers {
        [x, y] => [x, y, 1],
        [x, y, z] => [x, y, z],
        [x, y, z, devices] if devices == generation.devices_per_chip() => [x, y, z],
        _ => {
            let asked = numbers.iter().map(u32::to_string).collect::<Vec<_>>().join("x");
            let reason = format!("its shapes have {} dimensions", generation.axes());
            return Err(Error::NoSuchSlice { generation, asked: format!("shape {asked}"), reason });
        }
    };
    Slice::new(generation, dims, twisted)
}

fn cloud_dims(generation: Generation, size: u32) -> Result<[u32; 3], Error> {
    let unit = generation.cloud_units_per_chip();
    let dims = size.is_multiple_of(unit).then(|| usual_dims(generation, size / unit)).flatten();
    dims.ok_or_else(|| {
        let sizes = (1..=generation.max_chips()).filter(|&chips| usual_dims(generation, chips).is_some());
        let sizes: Vec<_> = sizes.take(9).map(|chips| (chips * unit).to_string()).collect();
        let most = generation.max_chips() * unit;
        let reason = format!("its sizes start {} and end at {most}", sizes.join(", "));
        Error::NoSuchSlice { generation, asked: format!("size {size}"), reason }
    })
}

/// The shape that Cloud gives a slice of so many chips: the one nearest to a square or a cube.
fn usual_dims(generation: Generation, chips: u32) -> Option<[u32; 3]> {
    if chips == 0 || chips > generation.max_chips() {
        return None;
    }
    if generation == Generation::Tpu8i {
        let dims = [chips.min(4), (chips / 4).clamp(1, 8), (chips / 32).max(1)];
        return (dims.iter().product::<u32>() == chips).then_some(dims);
    }
    if generation.axes() == 2 || chips <= 4 {
        let x = 1 << (chips.ilog2() / 2);
        return chips.is_power_of_two().then_some([x, chips / x, 1]);
    }
    match chips {
        8 => Some([2, 2, 2]),
        16 => Some([2, 2, 4]),
        32 => Some([2, 4, 4]),
        // Larger slices are built from 4x4x4 cubes.
        _ if chips.is_multiple_of(64) => {
            let cubes = chips / 64;
            let sides = (1..=cubes).flat_map(|x| (x..=cubes / x).map(move |y| [x, y, cubes / (x * y)]));
            let fitting = sides.filter(|&[x, y, z]| x * y * z == cubes && y <= z);
            fitting.min_by_key(|&[x, y, z]| x + y + z).map(|sides| sides.map(|side| side * 4))
        }
        _ => None,
    }
}
