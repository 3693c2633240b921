//! Files that are not usable plugins.

use std::process::Command;

use tpu_dist_pjrt::Plugin;

fn load_error(name: &str, source: &str) -> String {
    let path = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(format!("{path}.c"), source).unwrap();
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", "-o", &format!("{path}.so"), &format!("{path}.c")])
        .status();
    assert!(built.unwrap().success());
    Plugin::load(format!("{path}.so")).err().expect("it must not load").to_string()
}

#[test]
fn a_library_that_is_no_plugin_is_named() {
    let error = load_error("plain", "int answer(void) { return 42; }");
    assert!(error.contains("plain.so") && error.contains("does not export GetPjrtApi"), "{error}");
}

#[test]
fn an_old_plugin_is_refused_with_both_versions() {
    let source = "static struct { long head[4]; int major, minor; } api = { {40, 0, 24, 0}, 0, 12 };
                  void* GetPjrtApi(void) { return &api; }";
    let error = load_error("old", source);
    assert!(error.contains("version 0.12") && error.contains("0.54"), "{error}");
}
