//! Our client against our server. `tests/launcher/test_store.py` pairs each with torch's other half.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use tpu_dist_store::{Client, MAX_KEY_BYTES, MAX_VALUE_BYTES, Server};

const TIMEOUT: Duration = Duration::from_secs(20);

fn serve() -> (Server, u16) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (server, port) = (Server::default(), listener.local_addr().unwrap().port());
    let shared = server.clone();
    let serving = async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(shared.clone().serve(stream));
        }
    };
    std::thread::spawn(move || runtime.block_on(serving));
    (server, port)
}

fn connect(port: u16) -> Client {
    Client::connect("127.0.0.1", port, TIMEOUT).unwrap()
}

#[test]
fn clients_share_keys_until_a_reset() {
    let (server, port) = serve();
    let (mut first, mut second) = (connect(port), connect(port));
    let largest = vec![7; MAX_VALUE_BYTES];
    first.set("large", &largest).unwrap();
    first.set("empty", b"").unwrap();
    assert!(second.try_get("large").unwrap() == Some(largest));
    assert_eq!(second.try_get("empty").unwrap(), Some(vec![]));
    assert_eq!((first.add("n", 5).unwrap(), second.add("n", -7).unwrap()), (5, -2));
    server.reset();
    assert_eq!(connect(port).try_get("n").unwrap(), None);
    assert!(first.try_get("n").is_err());
}

/// `other` is a second client of the same store.
fn check_waits(client: &mut Client, other: &mut Client) {
    let (keys, brief) = (["first", "second"], Duration::from_millis(2));
    other.set("first", b"1").unwrap();
    assert!(!client.wait(&keys, brief).unwrap() && !client.wait(&keys, Duration::ZERO).unwrap());
    // Another request takes the wait back, whether or not it has been answered.
    assert_eq!(client.try_get("second").unwrap(), None);
    assert!(!client.wait(&["third"], brief).unwrap());
    other.set("third", b"3").unwrap();
    assert_eq!(client.add("waits", 7).unwrap(), 7);
    client.append("list", b"a").unwrap();
    other.append("list", b"b").unwrap();
    assert_eq!(client.try_get("list").unwrap().unwrap(), b"ab");

    assert!(!client.wait(&keys, brief).unwrap());
    other.set("second", b"").unwrap();
    assert!(client.wait(&keys, TIMEOUT).unwrap());
    assert_eq!(client.multi_get(&["third", "second", "first"]).unwrap(), [&b"3"[..], b"", b"1"]);
}

#[test]
fn a_wait_ends_with_its_keys_its_timeout_or_its_store() {
    let (server, port) = serve();
    let mut client = connect(port);
    check_waits(&mut client, &mut connect(port));
    assert!(!client.wait(&["never"], Duration::ZERO).unwrap());
    server.reset();
    assert!(client.wait(&["never"], TIMEOUT).is_err());
}

#[test]
fn the_client_refuses_what_the_server_would() {
    let mut client = connect(serve().1);
    assert!(client.set("key", &vec![0; MAX_VALUE_BYTES + 1]).is_err());
    assert!(client.try_get(&"k".repeat(MAX_KEY_BYTES)).is_err());
    assert_eq!(client.add("still connected", 1).unwrap(), 1);
}

#[test]
fn a_bad_request_ends_only_its_own_connection() {
    let port = serve().1;
    let hello = [0, 0xce, 0xf7, 0x85, 0x3c];
    let huge = u64::MAX.to_le_bytes();
    for request in [
        b"GET /".to_vec(),
        [&hello[..], &[99]].concat(),
        [&hello[..], &[1], &huge].concat(),
        [&hello[..], &[6], &huge].concat(),
    ] {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.write_all(&request).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(connect(port).add("n", 1).unwrap(), 1);
}

#[test]
fn connecting_to_a_silent_port_times_out() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let error = Client::connect("127.0.0.1", port, Duration::from_millis(100)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains(&format!("127.0.0.1 port {port}")), "{error}");
}

#[test]
#[ignore = "needs torch's server, so tests/launcher/test_store.py runs it"]
fn against_torch() {
    let port = std::env::var("TORCH_STORE_PORT").unwrap().parse().unwrap();
    let mut client = connect(port);
    check_waits(&mut client, &mut connect(port));
    assert_eq!(client.try_get("missing").unwrap(), None);
    assert_eq!(client.try_get("from torch").unwrap().unwrap(), b"ping");
    assert_eq!(client.add("counter", 2).unwrap(), 42);
    client.set("from rust", b"pong").unwrap();
}
