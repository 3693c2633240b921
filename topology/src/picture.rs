//! An SVG picture of a mesh: one panel for each axis, with its rings drawn over the chips.

use crate::mesh::axis_name;
use crate::{Device, Generation, Mesh};

/// Colours that stay distinct for colour-blind readers. Rings take them in turn.
const COLOURS: [&str; 8] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"];
/// Lengths in pixels.
const PITCH: f64 = 64.0;
const RADIUS: f64 = 13.0;
const MARGIN: f64 = 24.0;
const CAPTION: f64 = 22.0;
const PAGE_WIDTH: f64 = 1300.0;
/// Slices are laid out alike, so a few stand for all.
const MAX_SLICES: u32 = 4;
/// With more devices than this, the rings would hide each other, and only the first is drawn.
const MAX_BUSY_DEVICES: u32 = 256;

/// Where the chips are within a panel: one tile for each z plane of each slice.
struct Tiles {
    slices: u32,
    planes: u32,
    per_row: u32,
    cores: u32,
    width: f64,
    height: f64,
}

impl Tiles {
    fn new(mesh: &Mesh) -> Self {
        let slice = mesh.topology.slice();
        let ([x, y, planes], cores) = (slice.dims(), slice.generation().devices_per_chip());
        let slices = mesh.topology.slices().min(MAX_SLICES).min((1024 / slice.device_count()).max(1));
        let width = (f64::from(x * cores) * PITCH).max(2.0 * PITCH) + MARGIN;
        let per_row = ((PAGE_WIDTH / width) as u32).max((slices * planes).isqrt()).min(slices * planes);
        Self { slices, planes, per_row, cores, width, height: f64::from(y) * PITCH + CAPTION + MARGIN / 2.0 }
    }

    fn corner(&self, tile: u32) -> (f64, f64) {
        (f64::from(tile % self.per_row) * self.width, f64::from(tile / self.per_row) * self.height)
    }

    fn centre(&self, device: &Device) -> (f64, f64) {
        let [x, y, z] = device.coords;
        let (left, top) = self.corner(device.slice * self.planes + z);
        // A chip's two devices sit closer to each other than to the next chip.
        let offset = (f64::from(device.core) - f64::from(self.cores - 1) / 2.0) * 0.8;
        let column = (f64::from(x) + 0.5) * f64::from(self.cores) + offset;
        (left + column * PITCH, top + CAPTION + (f64::from(y) + 0.5) * PITCH)
    }

    fn size(&self) -> (f64, f64) {
        let rows = (self.slices * self.planes).div_ceil(self.per_row);
        (f64::from(self.per_row) * self.width, f64::from(rows) * self.height)
    }
}

impl Mesh {
    /// A picture of the chips, once for each axis, with that axis's rings as arrows between ranks.
    pub fn svg(&self, names: &[String]) -> String {
        let tiles = Tiles::new(self);
        let mut axes: Vec<_> = (0..self.axes.len()).filter(|&axis| self.axes[axis].size > 1).collect();
        if axes.is_empty() {
            axes.push(0);
        }
        let (panel_width, panel_height) = tiles.size();
        let (panel_width, panel_height) = (panel_width.max(260.0) + MARGIN, panel_height + 2.0 * CAPTION);
        let per_row = ((PAGE_WIDTH / panel_width) as usize).clamp(1, axes.len());
        let top = MARGIN + 2.5 * CAPTION;
        let width = (per_row as f64 * panel_width).max(600.0);
        let height = top + axes.len().div_ceil(per_row) as f64 * panel_height;

        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
             viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12' fill='#222'>\n<defs>\n"
        );
        for (index, colour) in COLOURS.iter().enumerate() {
            svg += &format!(
                "<marker id='head{index}' markerUnits='userSpaceOnUse' markerWidth='8' markerHeight='8' \
                 refX='7' refY='4' orient='auto'><path d='M0 0L8 4L0 8z' fill='{colour}'/></marker>\n"
            );
        }
        let mut key = String::from("Circles are ranks. Each colour is a ring, the first in bold.");
        if self.topology.slices() > 1 {
            key += &format!(" Dashes cross DCN. {} of {} slices.", tiles.slices, self.topology.slices());
        }
        svg += &format!(
            "</defs>\n<rect width='100%' height='100%' fill='white'/>\n\
             <text x='{MARGIN}' y='{}' font-size='18' font-weight='bold'>{}</text>\n\
             <text x='{MARGIN}' y='{}' fill='#666'>{key}</text>\n",
            MARGIN + 6.0,
            self.title(),
            MARGIN + 26.0,
        );
        for (panel, &axis) in axes.iter().enumerate() {
            let x = MARGIN + (panel % per_row) as f64 * panel_width;
            let y = top + (panel / per_row) as f64 * panel_height;
            let name = axis_name(names, axis).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            let cost = self.axes[axis];
            svg += &format!(
                "<g transform='translate({x} {})'>\n<text y='-8' font-size='13'><tspan font-weight='bold'>axis \
                 {name}</tspan>: {}, hops {}, load {}</text>\n{}{}</g>\n",
                y + CAPTION,
                cost.link_kind(),
                cost.hops,
                cost.link_load,
                self.draw_tiles(&tiles),
                self.draw_rings(&tiles, axis),
            );
        }
        svg + "</svg>\n"
    }

    fn draw_tiles(&self, tiles: &Tiles) -> String {
        let plane = if self.topology.slice().generation() == Generation::Tpu8i { "group" } else { "z =" };
        let mut svg = String::new();
        for tile in 0..tiles.slices * tiles.planes {
            let (x, y) = tiles.corner(tile);
            let slice = (self.topology.slices() > 1).then(|| format!("slice {}", tile / tiles.planes));
            let plane = (tiles.planes > 1).then(|| format!("{plane} {}", tile % tiles.planes));
            svg += &format!(
                "<rect x='{x}' y='{y}' width='{}' height='{}' rx='8' fill='#f5f6f8'/>\
                 <text x='{}' y='{}' fill='#666'>{}</text>\n",
                tiles.width - MARGIN,
                tiles.height - MARGIN / 2.0,
                x + 8.0,
                y + 16.0,
                slice.into_iter().chain(plane).collect::<Vec<_>>().join(", "),
            );
        }
        let (span, side) = (f64::from(tiles.cores - 1) * 0.8 * PITCH, 2.0 * RADIUS + 8.0);
        for device in self.devices.iter().filter(|device| device.core == 0 && device.slice < tiles.slices) {
            let (x, y) = tiles.centre(device);
            let (x, y, width) = (x - side / 2.0, y - side / 2.0, span + side);
            svg += &format!(
                "<rect x='{x:.0}' y='{y:.0}' width='{width:.0}' height='{side}' rx='5' fill='#dde1e7'/>\n"
            );
        }
        svg
    }

    fn draw_rings(&self, tiles: &Tiles, axis: usize) -> String {
        let size = self.axes[axis].size as usize;
        let stride = self.stride(axis);
        let crowded = tiles.slices * self.topology.slice().device_count() > MAX_BUSY_DEVICES;
        let (mut arrows, mut circles) = (String::new(), String::new());
        for (index, device) in self.devices.iter().enumerate().filter(|(_, d)| d.slice < tiles.slices) {
            let (ring, position) = (index / (stride * size) * stride + index % stride, index / stride % size);
            let next = &self.devices[index - position * stride + (position + 1) % size * stride];
            let (colour, (x, y)) = (ring % COLOURS.len(), tiles.centre(device));
            let leaves_tile = (device.slice, device.coords[2]) != (next.slice, next.coords[2]);
            if size > 1 && next.slice < tiles.slices && (ring == 0 || !crowded) {
                // Long arrows between tiles would hide the rest.
                let opacity = if ring > 0 && leaves_tile { 0.3 } else { 1.0 };
                arrows += &format!(
                    "<path d='{}' stroke='{}' stroke-width='{}' opacity='{opacity}'{} marker-end='url(#head{colour})'/>\n",
                    arc((x, y), tiles.centre(next)),
                    COLOURS[colour],
                    if ring == 0 { 2.6 } else { 1.3 },
                    if device.slice == next.slice { "" } else { " stroke-dasharray='6 4'" },
                );
            }
            let rank = self.ranks[index];
            circles += &format!(
                "<circle cx='{x:.0}' cy='{y:.0}' r='{RADIUS}' fill='{}'/><text x='{x:.0}' y='{:.0}'{}>{rank}</text>\n",
                COLOURS[colour],
                y + 4.0,
                if rank < 1000 { "" } else { " font-size='8'" },
            );
        }
        format!("<g fill='none'>\n{arrows}</g>\n<g fill='white' text-anchor='middle'>\n{circles}</g>\n")
    }
}

/// A curve from one circle's edge to another's. It bends to its left, so the way back does not cover it,
/// and further when it must pass other circles.
fn arc(from: (f64, f64), to: (f64, f64)) -> String {
    let (dx, dy) = (to.0 - from.0, to.1 - from.1);
    let length = dx.hypot(dy);
    let bend = if length < 1.3 * PITCH { 8.0 } else { (0.75 * PITCH).min(30.0 + length / 10.0) };
    let control = (from.0 + dx / 2.0 + dy / length * bend, from.1 + dy / 2.0 - dx / length * bend);
    let edge = |(x, y): (f64, f64)| {
        let scale = (RADIUS + 1.0) / (control.0 - x).hypot(control.1 - y);
        format!("{:.0} {:.0}", x + (control.0 - x) * scale, y + (control.1 - y) * scale)
    };
    format!("M{}Q{:.0} {:.0} {}", edge(from), control.0, control.1, edge(to))
}
