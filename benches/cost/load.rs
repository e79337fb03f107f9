//! An open-loop load on Redis: requests go out when they are due, whether or not earlier ones have been answered.
//!
//! Each request runs a script that takes the server far longer than it takes to send. So a few thousand a second fill
//! its CPU, and the generator is not the bottleneck.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

const REQUEST: &[u8] = b"EVAL \"local s = 0 for i = 1, 25000 do s = s + i end return 1\" 0\r\n";

/// In microseconds.
pub struct Outcome {
    /// From when each request was due until its answer, so that a stall counts for every request that it delays.
    pub latencies: Vec<u64>,
    /// How late each was sent.
    pub lateness: Vec<u64>,
}

fn connect(address: &str) -> (TcpStream, impl FnMut()) {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut answers = BufReader::new(socket.try_clone().unwrap()).lines();
    (socket, move || assert_eq!(answers.next().unwrap().unwrap(), ":1"))
}

/// On the reserved CPU, and ahead of everything else there. Threads inherit both.
pub fn take_priority() {
    let mut first = CpuSet::new();
    first.set(0).unwrap();
    sched_setaffinity(Pid::from_raw(0), &first).unwrap();
    let chrt = Command::new("chrt").args(["--fifo", "--pid", "1", &std::process::id().to_string()]).output().unwrap();
    assert!(chrt.status.success(), "the load generator needs real-time priority: {chrt:?}");
}

/// Requests arrive at random, `gap` apart on average.
pub fn run(address: &str, gap: Duration, length: Duration) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(1);
    let start = Instant::now() + Duration::from_millis(50);
    let next = |due: &Instant| Some(*due + gap.mul_f64(-(1.0 - rng.f64()).ln()));
    let schedule: Vec<Instant> =
        std::iter::successors(Some(start), next).take_while(|due| *due < start + length).collect();
    let (mut socket, mut await_answer) = connect(address);
    let late_by = |due: &Instant| due.elapsed().as_micros() as u64;
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let send = |due: &Instant| {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                let lateness = late_by(due);
                socket.write_all(REQUEST).unwrap();
                lateness
            };
            schedule.iter().map(send).collect()
        });
        let receive = |due| {
            await_answer();
            late_by(due)
        };
        Outcome { latencies: schedule.iter().map(receive).collect(), lateness: sender.join().unwrap() }
    })
}
