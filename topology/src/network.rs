//! The ICI links of a slice, and the way a send takes over them.

use crate::{Generation, Slice};

/// A slice's directed links, numbered from zero.
pub(crate) struct Network {
    dims: [u32; 3],
    wrap: [bool; 3],
    wiring: Wiring,
}

enum Wiring {
    Grid,
    /// Going round a dimension of this length also moves so far along each longer one.
    Twisted(u32),
    Boardfly,
}

/// Link numbers that each chip owns: two directions in each of three dimensions.
const PORTS: u32 = 6;
/// Bounds of a Boardfly pod.
const BOARDS: u32 = 8;
const GROUPS: u32 = 36;

impl Network {
    pub(crate) fn of(slice: Slice) -> Self {
        let dims = slice.dims();
        let wiring = match slice.generation() {
            Generation::Tpu8i => Wiring::Boardfly,
            _ if slice.twisted() => Wiring::Twisted(dims[0].min(dims[1]).min(dims[2])),
            _ => Wiring::Grid,
        };
        Self { dims, wrap: slice.wrap(), wiring }
    }

    /// One more than the largest link number.
    pub(crate) fn links(&self) -> usize {
        let between_boards = match self.wiring {
            Wiring::Boardfly => GROUPS * (BOARDS * BOARDS + GROUPS),
            _ => 0,
        };
        (self.chip_links() + between_boards) as usize
    }

    fn chip_links(&self) -> u32 {
        self.dims.iter().product::<u32>() * PORTS
    }

    /// Calls `cross` with each link between two chips, and returns the number of hops.
    pub(crate) fn route(&self, from: [u32; 3], to: [u32; 3], cross: impl FnMut(usize)) -> u32 {
        match self.wiring {
            Wiring::Twisted(short) => self.walk(from, self.twisted_moves(from, to, short), cross),
            Wiring::Boardfly if from[1..] != to[1..] => self.fly(from, to, cross),
            _ => self.walk(from, [0, 1, 2].map(|dim| self.shorter_way(dim, from[dim], to[dim])), cross),
        }
    }

    /// The signed distance along one dimension. A tie goes in the + direction.
    fn shorter_way(&self, dim: usize, from: u32, to: u32) -> i32 {
        let (length, straight) = (self.dims[dim] as i32, to as i32 - from as i32);
        let forward = straight.rem_euclid(length);
        match self.wrap[dim] {
            false => straight,
            true if 2 * forward <= length => forward,
            true => forward - length,
        }
    }

    /// The shortest of the ways that go round, or do not go round, each short dimension.
    fn twisted_moves(&self, from: [u32; 3], to: [u32; 3], short: u32) -> [i32; 3] {
        let long_dims = (0..3).filter(|&dim| self.dims[dim] != short).fold(0, |mask, dim| mask | 1 << dim);
        let ways = (0..8u32).filter(|round| round & long_dims == 0).map(|round| {
            [0, 1, 2].map(|dim| {
                let straight = to[dim] as i32 - from[dim] as i32;
                if self.dims[dim] != short {
                    self.shorter_way(dim, (from[dim] + short * round.count_ones()) % self.dims[dim], to[dim])
                } else if round >> dim & 1 == 0 {
                    straight
                } else {
                    straight + if straight > 0 { -(short as i32) } else { short as i32 }
                }
            })
        });
        ways.min_by_key(|moves| moves.iter().map(|n| n.abs()).sum::<i32>()).unwrap_or_default()
    }

    /// Makes the moves along x, then y, then z.
    fn walk(&self, mut at: [u32; 3], moves: [i32; 3], mut cross: impl FnMut(usize)) -> u32 {
        let [x, y, _] = self.dims;
        for (dim, count) in moves.into_iter().enumerate() {
            let (length, backward) = (self.dims[dim], count < 0);
            for _ in 0..count.abs() {
                let chip = at[0] + x * (at[1] + y * at[2]);
                cross((chip * PORTS + 2 * dim as u32 + u32::from(backward)) as usize);
                let (edge, other_edge) = if backward { (0, length - 1) } else { (length - 1, 0) };
                if at[dim] != edge {
                    at[dim] = at[dim].wrapping_add_signed(count.signum());
                    continue;
                }
                at[dim] = other_edge;
                if matches!(self.wiring, Wiring::Twisted(short) if short == length) {
                    for long in (0..3).filter(|&long| self.dims[long] != length) {
                        at[long] = (at[long] + length) % self.dims[long];
                    }
                }
            }
        }
        moves.iter().map(|count| count.unsigned_abs()).sum()
    }

    /// Boardfly between boards. Its ports are not public, so this assumes one link for each pair of
    /// boards in a group, one for each pair of groups, and one hop on every board that a send touches.
    fn fly(&self, from: [u32; 3], to: [u32; 3], mut cross: impl FnMut(usize)) -> u32 {
        let ([_, board, group], [_, last_board, last_group]) = (from, to);
        let of_group = |group: u32, link: u32| self.chip_links() + group * (BOARDS * BOARDS + GROUPS) + link;
        let copper = |group, from: u32, to: u32| (from != to).then(|| of_group(group, from * BOARDS + to));
        let links = if group == last_group {
            [copper(group, board, last_board), None, None]
        } else {
            let (exit, entry) = (last_group % self.dims[1], group % self.dims[1]);
            let optical = of_group(group, BOARDS * BOARDS + last_group);
            [copper(group, board, exit), Some(optical), copper(last_group, entry, last_board)]
        };
        links.into_iter().flatten().fold(1, |hops, link| {
            cross(link as usize);
            hops + 2
        })
    }
}

impl Slice {
    /// The ICI hops from one chip to another, or `None` if either lies outside the slice.
    pub fn hops(&self, from: [u32; 3], to: [u32; 3]) -> Option<u32> {
        let inside = (0..3).all(|dim| from[dim].max(to[dim]) < self.dims()[dim]);
        inside.then(|| Network::of(*self).route(from, to, |_| ()))
    }
}
