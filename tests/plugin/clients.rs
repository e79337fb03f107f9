//! More idle clients than corepin serves at once, on HTTP and on the admin socket.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use crate::support::host::Host;
use crate::support::machine::W8;
use crate::support::stand_in::CONTAINERD;

const LIMIT: usize = 64;

fn is_connected(client: &mut impl Read) -> bool {
    client.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Fills the listener three times over, and has `ask` get an answer each time.
fn assert_not_starved<C: Read + Write>(host: &Host, connect: impl Fn() -> C, ask: impl Fn()) {
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", host.corepin.pid())).unwrap().count();
    let at_rest = descriptors();
    let mut idle = Vec::new();
    for _ in 0..3 {
        for index in 0..LIMIT {
            let mut client = connect();
            // Half never finish their request, and half never begin it.
            client.write_all(&b"GET"[..index % 2 * 3]).unwrap();
            idle.push(client);
        }
        ask();
        // Had the request waited for the idle clients to time out, the second of them would be gone too.
        let second = idle.len() - LIMIT + 1;
        assert!(idle[second..].iter_mut().all(is_connected), "the answer came only after idle clients had timed out");
        assert!(descriptors() <= at_rest + LIMIT + 8);
    }
}

#[test]
fn idle_connections_do_not_starve_the_liveness_probe() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.serve_http();
    host.start_corepin();
    let connect = || {
        let client = TcpStream::connect(host.corepin.http_address()).unwrap();
        client.set_nonblocking(true).unwrap();
        client
    };
    assert_not_starved(&host, connect, || assert_eq!(host.corepin.get("/healthz").0, 200));
}

#[test]
fn idle_connections_do_not_starve_status() {
    let host = Host::new(W8, "");
    let connect = || {
        let client = UnixStream::connect(host.corepin.path("state/admin.sock")).unwrap();
        client.set_nonblocking(true).unwrap();
        client
    };
    assert_not_starved(&host, connect, || assert_eq!(host.corepin.status()["state"], "active"));
}
