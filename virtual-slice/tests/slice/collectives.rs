//! The virtual slice, through real processes, on modules that our own lowering does not write.

use tpu_dist_collectives::DeviceId;
use tpu_dist_pjrt::proto::Message;
use tpu_dist_pjrt::{CompileOptions, Value};

use crate::harness::{Rank, on_slice};
use crate::text::{CHANNEL, apply, groups, module, one, ragged, reducer, sum_over, table};

const WORLD: [[i32; 4]; 1] = [[0, 1, 2, 3]];
const PAIRS: [[i32; 2]; 2] = [[2, 0], [1, 3]];

/// `count` values that no other rank has.
fn values(rank: usize, count: i32) -> Vec<i32> {
    (0..count).map(|index| 100 * (rank as i32 + 1) + index).collect()
}

fn sorted(ids: &[DeviceId]) -> Vec<u32> {
    let mut ids: Vec<_> = ids.iter().map(|id| id.0).collect();
    ids.sort_unstable();
    ids
}

/// A rank's group in [`PAIRS`], and its place in it.
fn pair(rank: &Rank) -> ([usize; 2], usize) {
    [([2, 0], 1), ([1, 3], 0), ([2, 0], 0), ([1, 3], 1)][rank.index]
}

/// Options for several replicas, with no SPMD partitioner. `ids` go replica by replica.
fn replicated(ids: &[DeviceId], partitions: usize) -> CompileOptions {
    let (mut assignment, mut build) = (Message::default(), Message::default());
    let replicas = (ids.len() / partitions) as u64;
    assignment.set_int(1, replicas).set_int(2, partitions as u64);
    for partition in 0..partitions {
        let column = ids[partition..].iter().step_by(partitions).map(|id| id.0.into());
        assignment.push(3, Message::default().set_ints(1, column));
    }
    build.set_int(1, u64::MAX).set_int(4, replicas).set_int(5, partitions as u64).push(9, &assignment);
    CompileOptions::parse(&Message::default().push(3, &build).encode()).unwrap()
}

#[test]
fn a_permute_moves_data_and_gives_zeros_to_ranks_with_no_sender() {
    on_slice("v5e:2x2", 1, |rank| {
        let pairs = table(&[[0, 2], [2, 1], [3, 3]]);
        let text = one(
            "collective_permute",
            &format!("{{{CHANNEL}, source_target_pairs = {pairs}}}"),
            "3xi32",
            "3xi32",
        );
        let expected = [vec![0; 3], values(2, 3), values(0, 3), values(3, 3)];
        assert_eq!(rank.run(&text, &[(&[3], &values(rank.index, 3))]).unwrap()[0], expected[rank.index]);
    });
}

#[test]
fn a_ragged_all_to_all_writes_only_the_rows_that_arrive() {
    on_slice("v5e:2x2", 1, |rank| {
        let ([first, second], me) = pair(rank);
        let text = ragged(&PAIRS, "3x2xi32", "4x2xi32", "channel_id = 1 : i64,");
        let run = |[starts, sends, targets, receives]: [[i32; 2]; 4]| {
            let (input, initial) = (values(rank.index, 6), [-1; 8]);
            let tables = [&starts, &sends, &targets, &receives].map(|table| (&[2][..], &table[..]));
            rank.run(&text, &[&[(&[3, 2][..], &input[..]), (&[4, 2], &initial)], &tables[..]].concat())
        };
        // The first member keeps row 0 and sends rows 1 and 2. The second sends row 2 and keeps nothing.
        let mut tables = [[[0, 1], [1, 2], [3, 1], [1, 1]], [[2, 0], [1, 0], [0, 0], [2, 0]]];
        let (a, b) = (values(first, 6), values(second, 6));
        let expected = [[b[4], b[5], -1, -1, -1, -1, a[0], a[1]], [-1, -1, a[2], a[3], a[4], a[5], -1, -1]];
        assert_eq!(run(tables[me]).unwrap(), [expected[me]]);

        tables[0][2][1] = 3;
        let error = run(tables[me]).unwrap_err().to_string();
        assert!(error.contains("2 rows from member 0 to member 1 are out of bounds"), "{error}");
    });
}

#[test]
fn collectives_cut_and_join_along_later_dimensions() {
    on_slice("v5e:2x2", 1, |rank| {
        let (members, me) = pair(rank);
        let [a, b] = members.map(|member| values(member, 8));
        let run = |op, rest: String, to| {
            rank.run(&one(op, &rest, "2x4xi32", to), &[(&[2, 4], &values(rank.index, 8))]).unwrap().remove(0)
        };
        let over = groups(&PAIRS);
        let gathered =
            run("all_gather", format!("{{{over}, use_global_device_ids, all_gather_dim = 1}}"), "2x8xi32");
        assert_eq!(gathered, [&a[..4], &b[..4], &a[4..], &b[4..]].concat());

        let own = [0, 1, 4, 5].map(|index| index + 2 * me);
        let rest =
            format!("{} {{{over}, use_global_device_ids, scatter_dimension = 1}}", reducer("add", "i32"));
        assert_eq!(run("reduce_scatter", rest, "2x2xi32"), own.map(|index| a[index] + b[index]));

        let swap = |split, concat| {
            format!("{{{over}, split_count = 2, split_dimension = {split}, concat_dimension = {concat}}}")
        };
        let [x, y] = [&a, &b].map(|input| own.map(|index| input[index]));
        assert_eq!(run("all_to_all", swap(1, 0), "4x2xi32"), [x, y].concat());
        assert_eq!(run("all_to_all", swap(1, 1), "2x4xi32"), [&x[..2], &y[..2], &x[2..], &y[2..]].concat());
        assert_eq!(run("all_to_all", swap(0, 1), "1x8xi32"), [&a[4 * me..][..4], &b[4 * me..][..4]].concat());
    });
}

#[test]
fn with_no_channel_the_groups_count_replicas() {
    on_slice("v5e:2x2", 1, |rank| {
        let own = values(rank.index, 1);
        let gather = |partitions, rest: String, to| {
            let text = one("all_gather", &format!("{{{rest}, all_gather_dim = 0}}"), "1xi32", to);
            rank.run_with(&replicated(&rank.ids, partitions), &text, &[(&[1], &own)]).unwrap().remove(0)
        };
        let of = |ranks: &[usize]| ranks.iter().flat_map(|&rank| values(rank, 1)).collect::<Vec<_>>();
        assert_eq!(gather(1, format!("replica_groups = {}", table(&PAIRS)), "2xi32"), of(&pair(rank).0));
        // Two replicas of two partitions: each partition gathers over the replicas.
        let partition = rank.index % 2;
        assert_eq!(
            gather(2, format!("replica_groups = {}", table(&[[1, 0]])), "2xi32"),
            of(&[2 + partition, partition])
        );
        // With a channel, a group of replicas takes in all of their partitions.
        assert_eq!(
            gather(2, groups(&[[0], [1]]), "2xi32"),
            of(&[rank.index - partition, rank.index - partition + 1])
        );

        let id = |op| format!("stablehlo.{op} : tensor<ui32>\n");
        let text = module(
            &[],
            &["ui32", "ui32"],
            &format!("%r0 = {} %r1 = {}", id("replica_id"), id("partition_id")),
        );
        let ids = rank.run_with(&replicated(&rank.ids, 2), &text, &[]).unwrap();
        assert_eq!(ids, [[rank.index as i32 / 2], [partition as i32]]);
    });
}

#[test]
fn groups_are_positions_in_the_device_assignment() {
    on_slice("v5e:2x2", 1, |rank| {
        let options = CompileOptions::spmd(&[3, 0, 2, 1].map(|at| rank.ids[at]));
        let rest = format!("{{{}, use_global_device_ids, all_gather_dim = 0}}", groups(&[[0, 1], [2, 3]]));
        let text = one("all_gather", &rest, "1xi32", "2xi32");
        let gathered = rank.run_with(&options, &text, &[(&[1], &[rank.index as i32])]).unwrap();
        assert_eq!(gathered, [[[3, 0], [2, 1], [2, 1], [3, 0]][rank.index]]);
    });
}

#[test]
fn on_one_host_a_module_may_leave_devices_out() {
    on_slice("v5e:2x2", 1, |rank| {
        let (members, _) = pair(rank);
        let options = CompileOptions::spmd(&members.map(|member| rank.ids[member]));
        // The two pairs run different modules.
        let ty = format!("{}xi32", members[0]);
        let (text, own) =
            (one("all_reduce", &sum_over(&[[0, 1]]), &ty, &ty), values(rank.index, members[0] as i32));
        let sums = rank.run_with(&options, &text, &[(&members[..1], &own)]).unwrap();
        assert_eq!(sums[0], if members[0] == 2 { &[400, 402][..] } else { &[600] });
    });
}

#[test]
fn ids_and_coordinates_follow_the_hosts_of_a_slice() {
    on_slice("v5p:4x2x1", 1, |rank| {
        let own = rank.client.local_devices().unwrap().remove(0);
        let id = own.id.0;
        // The first host's ranks are on the second host's chips, and the other way round.
        assert_eq!(rank.ids.chunks(4).map(sorted).collect::<Vec<_>>(), [[2, 3, 6, 7], [0, 1, 4, 5]]);
        assert_eq!(own.kind, "TPU v5");
        assert_eq!(own.attributes["coords"], Value::Ints(vec![(id % 4).into(), (id / 4).into(), 0]));
        assert!(!own.attributes.contains_key("slice_index"));
        let listed = rank.client.devices().unwrap();
        let ids: Vec<_> = listed.iter().map(|device| device.id).collect();
        assert_eq!(ids.chunks(4).map(sorted).collect::<Vec<_>>(), [[0, 1, 4, 5], [2, 3, 6, 7]]);
        assert!(listed.contains(&own) && listed[rank.index] != own);

        let text = one("all_reduce", &sum_over(&[[0, 1]]), "i32", "i32");
        let error = rank.run_with(&CompileOptions::spmd(&rank.ids[..2]), &text, &[(&[], &[1])]).unwrap_err();
        assert!(error.to_string().contains("only some devices of a multi-host slice"), "{error}");
    });
}

#[test]
fn two_slices_are_numbered_as_libtpu_numbers_them() {
    on_slice("tpu7x:1x1x1", 2, |rank| {
        let own = rank.client.local_devices().unwrap().remove(0);
        assert_eq!(own.id, DeviceId([100_001, 100_000, 200_001, 200_000][rank.index]));
        assert_eq!(own.attributes["slice_index"], Value::Int(rank.index as i64 / 2));
        assert_eq!(own.attributes["core_on_chip"], Value::Int(1 - rank.index as i64 % 2));
        let text = one("all_reduce", &sum_over(&PAIRS), "i32", "i32");
        assert_eq!(rank.run(&text, &[(&[], &[1 << rank.index])]).unwrap(), [[5 << (rank.index % 2)]]);
    });
}

#[test]
fn independent_collectives_in_one_module_do_not_mix() {
    on_slice("v5e:2x2", 1, |rank| {
        let splits = [sum_over(&WORLD), sum_over(&PAIRS), sum_over(&[[0, 1], [2, 3]])];
        let step = |index: usize| {
            let rest = splits[index % 3].replace("handle = 1", &format!("handle = {}", index + 1));
            format!("%r{index} = {}", apply("all_reduce", &format!("%p{index}"), &rest, "i32", "i32"))
        };
        let text = module(&["i32"; 9], &["i32"; 9], &(0..9).map(step).collect::<String>());
        let own: Vec<_> = (1..=9).map(|factor| [factor << rank.index]).collect();
        let inputs: Vec<_> = own.iter().map(|value| (&[][..], &value[..])).collect();
        let sums = [15, 5 << (rank.index % 2), 3 << (rank.index & 2)];
        let expected: Vec<_> = (0..9).map(|index| [(index as i32 + 1) * sums[index % 3]]).collect();
        for _ in 0..5 {
            assert_eq!(rank.run(&text, &inputs).unwrap(), expected);
        }
    });
}

#[test]
fn a_collective_in_a_loop_runs_on_every_turn() {
    on_slice("v5e:2x2", 1, |rank| {
        let body = format!(
            "%zero = stablehlo.constant dense<0> : tensor<i32>
             %one = stablehlo.constant dense<1> : tensor<i32>
             %r0, %r1 = stablehlo.while(%turn = %zero, %x = %p0) : tensor<i32>, tensor<i32> cond {{
               %more = stablehlo.compare LT, %turn, %p1 : (tensor<i32>, tensor<i32>) -> tensor<i1>
               stablehlo.return %more : tensor<i1>
             }} do {{
               %next = stablehlo.add %turn, %one : tensor<i32>
               %sum = {}
               stablehlo.return %next, %sum : tensor<i32>, tensor<i32>
             }}",
            apply("all_reduce", "%x", &sum_over(&WORLD), "i32", "i32")
        );
        let text = module(&["i32"; 2], &["i32"; 2], &body);
        assert_eq!(rank.run(&text, &[(&[], &[rank.index as i32]), (&[], &[3])]).unwrap(), [[3], [6 * 4 * 4]]);
    });
}

#[test]
fn ranks_that_launch_different_modules_are_named_even_in_another_group() {
    on_slice("v5e:2x2", 1, |rank| {
        let rest = sum_over(&PAIRS);
        let rest = if rank.index == 2 { rest.replace("stablehlo.add", "stablehlo.maximum") } else { rest };
        let error =
            rank.run(&one("all_reduce", &rest, "i32", "i32"), &[(&[], &[1])]).unwrap_err().to_string();
        for part in ["launched different modules", "ranks 0,1,3: module test", "rank 2: module test"] {
            assert!(error.contains(part), "{error}");
        }
    });
}

#[test]
fn a_mosaic_kernel_is_refused_by_name() {
    on_slice("v5e:1x1", 1, |rank| {
        let text = one("custom_call", "{call_target_name = \"tpu_custom_call\"}", "i32", "i32");
        let error = rank.run(&text, &[(&[], &[1])]).unwrap_err().to_string();
        assert!(error.contains("Mosaic (Pallas) kernel, which only a real TPU can run"), "{error}");
    });
}
