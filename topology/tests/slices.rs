//! Names parse as people type them, and devices come out as libtpu lists them.

use tpu_dist_topology::{Generation, Slice, Topology};

#[test]
fn devices_agree_with_libtpu() {
    let lines: Vec<_> = include_str!("libtpu_devices.txt").lines().filter(|l| !l.starts_with('#')).collect();
    assert_eq!(lines.len(), 16);
    for line in lines {
        let fields: Vec<_> = line.split(" | ").collect();
        let slice: Slice = fields[0].parse().unwrap();
        let devices = Topology::new(slice, fields[1].parse().unwrap()).unwrap().devices();
        let digest = devices
            .iter()
            .flat_map(|d| [d.id, d.slice, d.host, d.coords[0], d.coords[1], d.coords[2], d.core])
            .fold(0xcbf29ce484222325, |hash: u64, n| (hash ^ u64::from(n)).wrapping_mul(0x100000001b3));
        let wrap: String = slice.wrap().iter().map(|&wraps| if wraps { '1' } else { '0' }).collect();
        let ids: Vec<_> = devices.iter().take(8).map(|device| device.id.to_string()).collect();
        let (slices, kind) = (fields[1], slice.generation().device_kind());
        assert_eq!(format!("{slice} | {slices} | {kind} | {wrap} | {digest:016x} | {}", ids.join(" ")), line);
    }
}

#[test]
fn names_have_one_canonical_form() {
    for (typed, canonical) in [
        (" V5E:2X2 ", "v5e:2x2"),
        ("v5p:1x2x1", "v5p:1x2x1"),
        ("v5litepod-16", "v5e:4x4"),
        ("v6e-8", "v6e:2x4"),
        ("v6e-1", "v6e:1x1"),
        ("v4-8", "v4:2x2x1"),
        ("v5p-128", "v5p:4x4x4"),
        ("v5p-256_twisted", "v5p:4x4x8_twisted"),
        ("v5p-12288", "v5p:16x16x24"),
        ("TPU7x-8", "tpu7x:2x2x1"),
        ("tpu7x:2,2,1,2", "tpu7x:2x2x1"),
        ("v5e:4,4,1", "v5e:4x4"),
        ("v5e 4, 4, 1", "v5e:4x4"),
        ("TPU v5 lite: 2×4", "v5e:2x4"),
        ("v4-2x2x4", "v4:2x2x4"),
        ("tpu8t:4x4x4", "8t:4x4x4"),
        ("8i-1152", "8i:4x8x36"),
        ("tpu8i:4,1,1,2", "8i:4x1x1"),
        ("tpu7-8", "tpu7x:2x2x1"),
        ("TPU7:2x2x2", "tpu7x:2x2x2"),
    ] {
        let slice: Slice = typed.parse().unwrap_or_else(|error| panic!("{typed}: {error}"));
        assert_eq!(slice.to_string(), canonical);
        assert_eq!(canonical.parse(), Ok(slice));
        let shape = slice.torch_tpu_topology();
        assert_eq!(Slice::with_shape(slice.generation(), &shape).unwrap().dims(), slice.dims());
    }
    for generation in Generation::ALL {
        assert_eq!(generation.device_kind().parse(), Ok(generation));
    }
}

#[test]
fn bad_names_say_why() {
    for (typed, reason) in [
        ("", "such as v5e:2x2"),
        ("v9:2x2", "such as v5e:2x2"),
        ("v5e", "such as v5e:2x2"),
        ("v5e:2x", "such as v5e:2x2"),
        ("v5e:0x2", "at least 1"),
        ("v5e:3x2", "1 or even"),
        ("v5e:2x2x2", "2 dimensions"),
        ("v5e-12", "1, 2, 4, 8, 16"),
        ("v5p:4x4x4_twisted", "such as 4x4x8"),
        ("v5p:65536x65536x99999999999999", "a whole pod has 8960 chips"),
    ] {
        let message = typed.parse::<Slice>().unwrap_err().to_string();
        assert!(message.contains(reason), "{typed}: {message}");
    }
    let slice = "v5e:2x2".parse().unwrap();
    assert!(Topology::new(slice, 0).is_err() && Topology::new(slice, u32::MAX).is_err());
}
