use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

use super::*;
use crate::engine::model::set;

/// Accepts `b.scope`, and refuses `a.scope` until it is told otherwise.
struct FakeSystemd {
    calls: mpsc::Receiver<&'static str>,
    refuses: Arc<AtomicBool>,
}

impl FakeSystemd {
    fn listen(socket: &Path) -> Self {
        let listener = UnixListener::bind(socket).unwrap();
        let (called, calls) = mpsc::channel();
        let fake = Self { calls, refuses: Arc::new(AtomicBool::new(true)) };
        let refuses = fake.refuses.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = Self::serve(BufReader::new(client), &called, &refuses);
            }
        });
        fake
    }

    fn serve(mut client: BufReader<UnixStream>, called: &mpsc::Sender<&str>, refuses: &AtomicBool) -> io::Result<()> {
        for _auth_and_begin in 0..2 {
            client.read_line(&mut String::new())?;
        }
        client.get_mut().write_all(b"OK 0\r\n")?;
        loop {
            let mut header = [0; 16];
            client.read_exact(&mut header)?;
            let length = |at: usize| u32::from_le_bytes(header[at..at + 4].try_into().unwrap()) as usize;
            let mut rest = vec![0; length(12).next_multiple_of(8) + length(4)];
            client.read_exact(&mut rest)?;
            let unit = if String::from_utf8_lossy(&rest).contains("a.scope") { "a.scope" } else { "b.scope" };
            let _ = called.send(unit);
            let reply: &[u8] = if unit == "a.scope" && refuses.load(Ordering::SeqCst) {
                b"l\x03\0\x01\x09\0\0\0\x01\0\0\0\0\0\0\0\x04\0\0\0busy\0"
            } else {
                b"l\x02\0\x01\0\0\0\0\x01\0\0\0\0\0\0\0"
            };
            client.get_mut().write_all(reply)?;
        }
    }

    fn new_calls(&self) -> String {
        self.calls.try_iter().collect::<Vec<_>>().join(" ")
    }
}

fn change() -> Change {
    Change { id: "c".into(), cpus: Some(set("1")), mems: None, quota: None }
}

fn push(sender: &Sender, unit: &str, cgroup_dir: &Path) {
    sender.queue.push(unit, Pending { cgroup_dir: cgroup_dir.to_owned(), change: change() });
}

#[test]
fn a_refused_unit_is_a_trouble_and_is_retried_after_a_pause_without_holding_up_others() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("private");
    let systemd = FakeSystemd::listen(&socket);
    let mut sender = Sender::new(&socket, Queue::default());
    let start = Instant::now();
    push(&sender, "a.scope", dir.path());
    push(&sender, "b.scope", dir.path());
    assert!(sender.send_due(start).unwrap_err().to_string().contains("refuses the new properties of a.scope: busy"));
    assert_eq!(systemd.new_calls(), "a.scope b.scope");

    push(&sender, "b.scope", dir.path());
    assert!(sender.send_due(start + PAUSE_AFTER_FAILURE / 2).is_err());
    assert_eq!(systemd.new_calls(), "b.scope");

    systemd.refuses.store(false, Ordering::SeqCst);
    sender.send_due(start + PAUSE_AFTER_FAILURE).unwrap();
    assert_eq!(systemd.new_calls(), "a.scope");
}

#[test]
fn an_unreachable_systemd_is_tried_again_only_after_a_pause() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("private");
    let mut sender = Sender::new(&socket, Queue::default());
    let start = Instant::now();
    push(&sender, "b.scope", dir.path());
    assert!(sender.send_due(start).unwrap_err().to_string().contains("cannot reach systemd"));

    let systemd = FakeSystemd::listen(&socket);
    assert!(sender.send_due(start + PAUSE_AFTER_FAILURE / 2).is_err());
    assert_eq!(systemd.new_calls(), "");
    sender.send_due(start + PAUSE_AFTER_FAILURE).unwrap();
    assert_eq!(systemd.new_calls(), "b.scope");
}

#[test]
fn a_refusal_ends_with_its_container() {
    let dir = tempfile::tempdir().unwrap();
    let cgroup = tempfile::tempdir().unwrap();
    let socket = dir.path().join("private");
    let _systemd = FakeSystemd::listen(&socket);
    let mut sender = Sender::new(&socket, Queue::default());
    push(&sender, "a.scope", cgroup.path());
    assert!(sender.send_due(Instant::now()).is_err());
    drop(cgroup);
    sender.send_due(Instant::now()).unwrap();
}

#[test]
fn the_retry_needs_no_further_write() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("private");
    let fake = FakeSystemd::listen(&socket);
    let mut systemd = Systemd::new(&socket);
    // The limits are only there to end a failing test.
    let limit = Duration::from_secs(30);
    systemd.set("a.scope", dir.path().to_owned(), change());
    systemd.drain(limit);
    assert!(systemd.trouble().is_some());

    fake.refuses.store(false, Ordering::SeqCst);
    let deadline = Instant::now() + limit;
    while systemd.trouble().is_some() {
        assert!(Instant::now() < deadline, "the refused unit was not sent again");
        std::thread::sleep(Duration::from_millis(10));
    }
    assert!(!systemd.is_busy());
}
