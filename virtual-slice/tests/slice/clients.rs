//! A client's start and end.

use std::env;
use std::io::{self, BufRead};
use std::os::fd::BorrowedFd;
use std::process::{Command, Stdio};

use nix::unistd::fork;
use tpu_dist_pjrt::{CompileOptions, Plugin, Program, call, raw_slice, sys};

use crate::harness::{Rank, download, exchange, on_processes, plugin_path, test_name};
use crate::raw::RawClient;
use crate::text::{one, sum_over};

fn sum() -> String {
    one("all_reduce", &sum_over(&[[0, 1]]), "i32", "i32")
}

fn set(name: &str, value: &str) {
    // SAFETY: no client is alive, so no other thread reads the environment.
    unsafe { env::set_var(name, value) };
}

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn a_client_takes_all_its_state_with_it() {
    on_processes("v5p:1x2x1", &[], |index| {
        let mut counts = Vec::new();
        for (round, order) in ["0", "rank", "0", "0"].into_iter().enumerate() {
            set("TPU_DIST_VIRTUAL_ORDER", order);
            let rank = Rank::start(&format!("round {round}"));
            assert_eq!(rank.ids[index].0 as usize, if order == "rank" { index } else { 1 - index });
            assert_eq!(rank.run(&sum(), &[(&[], &[1 + index as i32])]).unwrap(), [[3]]);
            // A second client beside it is the same one, and its end is not yet the end.
            drop(Plugin::load(plugin_path()).unwrap().client(&[]).unwrap());
            // The client ends with launches queued, whose executable and buffers have gone.
            let executable = rank
                .client
                .compile(Program::Mlir(sum().as_bytes()), &CompileOptions::spmd(&rank.ids))
                .unwrap();
            let mut value = rank.upload(&[], &[1]).unwrap();
            for _ in 0..20 {
                value = executable.run(&[vec![&value]]).unwrap().remove(0).remove(0);
            }
            if index == 0 {
                assert_eq!(download(&value).unwrap(), [1 << 20]);
            }
            drop((executable, value, rank));
            counts.push(threads());
        }
        // A thread may still be on its way out, but none is left behind by every round.
        assert!(counts[3] < counts[0] + 3, "{counts:?}");
    });
}

#[test]
fn a_buffer_dropped_in_a_callback_is_freed_when_the_client_ends() {
    struct Dropped(Plugin, *mut sys::PJRT_Buffer);
    unsafe extern "C" fn drop_buffer(_: *mut sys::PJRT_Error, dropped: *mut std::ffi::c_void) {
        // SAFETY: the test's `Dropped`, whose buffer is destroyed only here.
        unsafe {
            let Dropped(plugin, buffer) = *dropped.cast();
            call!(plugin, PJRT_Buffer_Destroy, PJRT_Buffer_Destroy_Args { buffer: buffer }).unwrap();
        }
    }
    #[repr(align(64))]
    struct Aligned([i32; 1024]);

    on_processes("v5e:1x1", &[], |_| {
        let RawClient { plugin, raw } = RawClient::new(Plugin::load(plugin_path()).unwrap()).ok().unwrap();
        let (memory, dims) = (Aligned([0; 1024]), [1024]);
        // SAFETY: the memory outlives the buffer that borrows it, and the event outlives the client.
        unsafe {
            let own = call!(
                plugin,
                PJRT_Client_AddressableDevices,
                PJRT_Client_AddressableDevices_Args { client: raw }
            );
            let made = call!(
                plugin,
                PJRT_Client_BufferFromHostBuffer,
                PJRT_Client_BufferFromHostBuffer_Args {
                    client: raw,
                    data: memory.0.as_ptr().cast(),
                    type_: sys::PJRT_Buffer_Type_PJRT_Buffer_Type_S32,
                    dims: dims.as_ptr(),
                    num_dims: 1,
                    host_buffer_semantics:
                        sys::PJRT_HostBufferSemantics_PJRT_HostBufferSemantics_kImmutableZeroCopy,
                    device: *own.unwrap().addressable_devices,
                }
            )
            .unwrap();
            let is_freed = || {
                call!(
                    plugin,
                    PJRT_Event_IsReady,
                    PJRT_Event_IsReady_Args { event: made.done_with_host_buffer }
                )
                .unwrap()
                .is_ready
            };
            let ready =
                call!(plugin, PJRT_Buffer_ReadyEvent, PJRT_Buffer_ReadyEvent_Args { buffer: made.buffer })
                    .unwrap()
                    .event;
            call!(plugin, PJRT_Event_Await, PJRT_Event_Await_Args { event: ready }).unwrap();
            let mut dropped = Dropped(plugin, made.buffer);
            call!(
                plugin,
                PJRT_Event_OnReady,
                PJRT_Event_OnReady_Args {
                    event: ready,
                    callback: Some(drop_buffer),
                    user_arg: (&raw mut dropped).cast()
                }
            )
            .unwrap();
            assert!(!is_freed());
            call!(plugin, PJRT_Client_Destroy, PJRT_Client_Destroy_Args { client: raw }).unwrap();
            assert!(is_freed());
        }
    });
}

#[test]
fn a_start_waits_for_the_slice_and_names_who_is_missing() {
    on_processes("v5e:2x2", &[("TPU_DIST_VIRTUAL_START_TIMEOUT", "1")], |index| {
        if index == 2 {
            let failure = RawClient::new(Plugin::load(plugin_path()).unwrap()).err().unwrap();
            assert_eq!(failure.code, sys::PJRT_Error_Code_PJRT_Error_Code_DEADLINE_EXCEEDED);
            assert!(
                failure.message.contains("rank 2 started the TPU runtime, but ranks 0,1,3 did not within 1s"),
                "{}",
                failure.message
            );
        }
        exchange("given up", 0);
    });
}

#[test]
fn a_signal_ends_the_start_and_then_reaches_its_handler() {
    use std::sync::atomic::{AtomicU32, Ordering};

    use nix::sys::signal::{SigHandler, Signal, raise, signal};

    static HANDLED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn handle(_: i32) {
        HANDLED.fetch_add(1, Ordering::Relaxed);
    }
    on_processes("v5p:1x2x1", &[], |index| {
        if index == 0 {
            // SAFETY: the handler only touches an atomic.
            unsafe { signal(Signal::SIGINT, SigHandler::Handler(handle)) }.unwrap();
            let start =
                std::thread::spawn(|| RawClient::new(Plugin::load(plugin_path()).unwrap()).err().unwrap());
            // Until the wait begins, the signal goes straight to the handler.
            let mut raised = 0;
            while HANDLED.load(Ordering::Relaxed) == raised && !start.is_finished() {
                std::thread::sleep(std::time::Duration::from_millis(10));
                raise(Signal::SIGINT).unwrap();
                raised += 1;
            }
            let failure = start.join().unwrap();
            assert!(failure.message.contains("a signal ended its wait for rank 1"), "{}", failure.message);
            assert_eq!(HANDLED.load(Ordering::Relaxed), raised);
        }
        exchange("interrupted", 0);
    });
}

#[test]
fn bad_variables_are_named() {
    on_processes("v5e:1x1", &[], |_| {
        for (name, value, reason) in [
            ("TPU_DIST_VIRTUAL_STRICT", "maybe", "must be 0 or 1, not \"maybe\""),
            ("TPU_DIST_VIRTUAL_ORDER", "reverse", "must be `rank` or a whole number"),
            ("TPU_DIST_VIRTUAL_START_TIMEOUT", "-1", "must be seconds, from 0 to"),
            ("TPU_DIST_VIRTUAL_FAULT", "rank=0", "must be one of `stall`"),
            ("TPU_DIST_VIRTUAL_FAULT", "rank=1,fail", "names rank 1"),
        ] {
            set(name, value);
            let error = Plugin::load(plugin_path()).err().unwrap().to_string();
            assert!(error.contains(&format!("{name} {reason}")), "{error}");
            set(name, "");
        }
    });
}

#[test]
fn every_view_of_the_devices_agrees_and_none_follows_the_ranks() {
    on_processes("v5e:2x2", &[("TPU_DIST_VIRTUAL_ORDER", "7")], |index| {
        let rank = Rank::start("ids");
        let listed: Vec<_> = rank.client.devices().unwrap().iter().map(|device| device.id).collect();
        assert!(listed != rank.ids && !listed.is_sorted() && !rank.ids.is_sorted());
        let client = RawClient::new(Plugin::load(plugin_path()).unwrap()).ok().unwrap();
        let RawClient { plugin, raw } = client;
        let mut assignment = [0; 4];
        // SAFETY: the client is live, and owns its devices.
        unsafe {
            call!(
                plugin,
                PJRT_Client_DefaultDeviceAssignment,
                PJRT_Client_DefaultDeviceAssignment_Args {
                    client: raw,
                    num_replicas: 1,
                    num_partitions: 4,
                    default_assignment_size: 4,
                    default_assignment: assignment.as_mut_ptr(),
                }
            )
            .unwrap();
            assert!(listed.iter().map(|id| id.0 as i32).eq(assignment));

            let process =
                call!(plugin, PJRT_Client_ProcessIndex, PJRT_Client_ProcessIndex_Args { client: raw });
            assert_ne!(process.unwrap().process_index, index as i32);

            let own = call!(
                plugin,
                PJRT_Client_AddressableDevices,
                PJRT_Client_AddressableDevices_Args { client: raw }
            )
            .unwrap();
            let &[own] = raw_slice(own.addressable_devices, own.num_addressable_devices) else { panic!() };
            let id = rank.ids[index].0 as i32;
            let by_id = call!(
                plugin,
                PJRT_Client_LookupDevice,
                PJRT_Client_LookupDevice_Args { client: raw, id: id }
            );
            let by_index = call!(
                plugin,
                PJRT_Client_LookupAddressableDevice,
                PJRT_Client_LookupAddressableDevice_Args { client: raw, local_hardware_id: 0 }
            );
            assert_eq!([by_id.unwrap().device, by_index.unwrap().addressable_device], [own; 2]);
            let local =
                call!(plugin, PJRT_Device_LocalHardwareId, PJRT_Device_LocalHardwareId_Args { device: own });
            assert_eq!(local.unwrap().local_hardware_id, 0);
        }
    });
}

#[test]
fn a_chip_is_one_jobs_and_is_free_once_its_holder_is_killed() {
    const HOLD: &str = "TPU_DIST_TEST_HOLD";
    let name = test_name(&|| ());
    on_processes("v5e:1x1", &[], |_| {
        let start = || Plugin::load(plugin_path()).unwrap().client(&[]);
        if env::var_os(HOLD).is_some() {
            let _client = start().unwrap();
            // A forked child of the holder outlives it, until the test closes their input.
            // SAFETY: the child only reads, and exits.
            unsafe {
                if fork().unwrap().is_child() {
                    let _ = nix::unistd::write(BorrowedFd::borrow_raw(1), b"holding\n");
                }
                let _ = nix::unistd::read(BorrowedFd::borrow_raw(0), &mut [0]);
                nix::libc::_exit(0);
            }
        }
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", name, "--nocapture"]).env(HOLD, "1");
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let _input = holder.stdin.take();
        let mut lines = io::BufReader::new(holder.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("holding")));

        let error = start().err().unwrap().to_string();
        assert!(error.contains(&format!("rank 0, which process {} holds", holder.id())), "{error}");
        set("TORCHELASTIC_RESTART_COUNT", "1");
        drop(start().unwrap());
        // SAFETY: as in `set`.
        unsafe { env::remove_var("TORCHELASTIC_RESTART_COUNT") };
        assert!(start().is_err());
        holder.kill().and_then(|()| holder.wait()).unwrap();
        start().unwrap();
    });
}
