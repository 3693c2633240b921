//! The `tpurun` command.

fn main() {
    tpu_dist_launcher::tpurun()
}
