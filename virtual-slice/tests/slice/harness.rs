//! Runs a test's body as every rank of a virtual slice, by starting the test binary again for each.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use tpu_dist_collectives::{DType, DeviceId, TensorType};
use tpu_dist_pjrt::{Buffer, Client, CompileOptions, Error, Plugin, Program};
use tpu_dist_topology::Topology;

const DEADLINE: Duration = Duration::from_secs(600);
const IS_RANK: &str = "TPU_DIST_TEST_RANK";
const FINISHED: &str = "this rank reached the end of the test";

fn installed(variable: &str, file: &str, target: &str) -> PathBuf {
    let in_venv = || {
        let versions = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.venv/lib")).ok()?;
        versions
            .flatten()
            .map(|python| python.path().join("site-packages").join(file))
            .find(|path| path.exists())
    };
    let found = env::var_os(variable).map(PathBuf::from).or_else(in_venv);
    found.unwrap_or_else(|| panic!("{file} is missing: run `make {target}`, or set {variable}"))
}

pub fn engine() -> PathBuf {
    installed("TPU_DIST_VIRTUAL_ENGINE", "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so", "setup")
}

pub fn libtpu() -> PathBuf {
    installed("TPU_DIST_LIBTPU", "libtpu/libtpu.so", "test-libtpu")
}

/// One process of the slice.
pub struct Rank {
    pub index: usize,
    pub client: Client,
    /// Every rank's device.
    pub ids: Vec<DeviceId>,
}

pub fn plugin_path() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libtpu_dist_virtual_slice.so")
}

/// Gives every rank's `value`, once all have come this far. It does not use the device.
pub fn exchange(name: &str, value: u32) -> Vec<u32> {
    let variable = |name| env::var(name).unwrap();
    let mut store =
        tpu_dist_store::Client::connect("127.0.0.1", variable("MASTER_PORT").parse().unwrap(), DEADLINE)
            .unwrap();
    store.set(&format!("test/{name}/{}", variable("RANK")), &value.to_le_bytes()).unwrap();
    let of_rank = |rank| loop {
        match store.try_get(&format!("test/{name}/{rank}")).unwrap() {
            Some(bytes) => break u32::from_le_bytes(bytes.try_into().unwrap()),
            None => thread::sleep(Duration::from_millis(5)),
        }
    };
    (0..variable("WORLD_SIZE").parse::<u32>().unwrap()).map(of_rank).collect()
}

pub fn download(buffer: &Buffer) -> Result<Vec<i32>, Error> {
    Ok(buffer.download()?.as_chunks().0.iter().copied().map(i32::from_le_bytes).collect())
}

impl Rank {
    /// Starts the runtime. `name` must differ from that of the test's other starts.
    pub fn start(name: &str) -> Self {
        let client = Plugin::load(plugin_path()).unwrap().client(&[]).unwrap();
        let ids = exchange(name, client.local_devices().unwrap()[0].id.0).into_iter().map(DeviceId).collect();
        Self { index: env::var(IS_RANK).unwrap().parse().unwrap(), client, ids }
    }

    pub fn upload(&self, shape: &[usize], values: &[i32]) -> Result<Buffer, Error> {
        let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.client.upload(0, &TensorType::new(DType::I32, shape), &bytes)
    }

    /// Runs a module with a partition on every rank. Its parameters and results are all `i32`.
    pub fn run(&self, text: &str, inputs: &[(&[usize], &[i32])]) -> Result<Vec<Vec<i32>>, Error> {
        self.run_with(&CompileOptions::spmd(&self.ids), text, inputs)
    }

    pub fn run_with(
        &self,
        options: &CompileOptions,
        text: &str,
        inputs: &[(&[usize], &[i32])],
    ) -> Result<Vec<Vec<i32>>, Error> {
        let executable = self.client.compile(Program::Mlir(text.as_bytes()), options)?;
        let buffers =
            inputs.iter().map(|(shape, values)| self.upload(shape, values)).collect::<Result<Vec<_>, _>>()?;
        let results = executable.run(&[buffers.iter().collect()])?.remove(0);
        results.iter().map(download).collect()
    }
}

/// Ends the ranks if the test fails before they do.
struct Processes(Vec<Child>);

impl Drop for Processes {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// The calling test's name, as libtest knows it.
pub fn test_name<Body>(_: &Body) -> &'static str {
    let path = std::any::type_name::<Body>().split_once("::").expect("a closure has a path").1;
    path.trim_end_matches("::{{closure}}")
}

/// Runs `body`, a closure written in the test itself, in one process for each device.
pub fn on_slice(slice: &str, slices: u32, body: impl FnOnce(&Rank)) {
    launch(test_name(&body), slice, slices, &[], |_| body(&Rank::start("ids")));
}

/// As [`on_slice`], with more variables. The body gets its rank, and starts the runtime itself.
pub fn on_processes(slice: &str, variables: &[(&str, &str)], body: impl FnOnce(usize)) {
    launch(test_name(&body), slice, 1, variables, body);
}

fn launch(test: &str, slice: &str, slices: u32, variables: &[(&str, &str)], body: impl FnOnce(usize)) {
    let topology = Topology::new(slice.parse().unwrap(), slices).unwrap();
    let binary = env::current_exe().unwrap();
    if let Ok(index) = env::var(IS_RANK) {
        body(index.parse().unwrap());
        return println!("{FINISHED}");
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let store = tpu_dist_store::Server::default();
        runtime.block_on(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(store.clone().serve(stream));
            }
        })
    });

    let logs = tempfile::tempdir().unwrap();
    let log = |rank: usize| logs.path().join(rank.to_string());
    let mut processes = Processes(Vec::new());
    for rank in 0..topology.device_count() as usize {
        let output = File::create(log(rank)).unwrap();
        let mut command = Command::new(&binary);
        command
            .args(["--include-ignored", "--exact", test, "--nocapture"])
            .env("TPU_DIST_VIRTUAL_ENGINE", engine());
        command.envs([
            (IS_RANK, rank.to_string()),
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", topology.device_count().to_string()),
            ("MASTER_ADDR", "127.0.0.1".into()),
            ("MASTER_PORT", port.to_string()),
            ("TPU_DIST_ADDR", "127.0.0.1".into()),
            ("TPU_DIST_JOB_SECRET", format!("a test on port {port}")),
            ("TPU_DIST_VIRTUAL", slice.into()),
            ("TPU_DIST_VIRTUAL_SLICES", slices.to_string()),
            ("TPU_DIST_VIRTUAL_STRICT", "1".into()),
            ("TORCHELASTIC_USE_AGENT_STORE", "True".into()),
            ("TPU_SKIP_MDS_QUERY", "1".into()),
        ]);
        command.envs(variables.iter().copied());
        processes.0.push(command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap());
    }

    let start = Instant::now();
    loop {
        let ends: Vec<_> = processes.0.iter_mut().map(|child| child.try_wait().unwrap()).collect();
        let failed = ends.iter().position(|end| end.is_some_and(|status| !status.success()));
        if failed.is_some() || ends.iter().all(Option::is_some) || start.elapsed() > DEADLINE {
            let outputs: Vec<_> =
                (0..ends.len()).map(|rank| fs::read_to_string(log(rank)).unwrap()).collect();
            match failed.or(outputs.iter().position(|output| !output.contains(FINISHED))) {
                Some(rank) => {
                    panic!("rank {rank} failed or did not finish ({:?})\n{}", ends[rank], outputs[rank])
                }
                None => return,
            }
        }
        thread::sleep(Duration::from_millis(20));
    }
}
