//! `corepin top`. It reads the kernel's counters itself, so the daemon only says who has which CPUs.

mod draw;
mod load;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use load::Load;

use super::other_users::ThreadTimes;
use super::report;
use crate::cli::{Format, Output, screen};
use crate::edge::cgroup::CgroupFs;
use crate::engine::report::Report;
use crate::engine::report::load::Sample;
use crate::paths::{ProcRoot, StateDir};

const SHARED_LISTED: usize = 12;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  corepin top
  corepin top -o json --interval 30 | jq '.containers[] | select(.idleCpus > 1)'")]
pub struct Args {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    proc: ProcRoot,
    #[command(flatten)]
    output: Output,
    /// How long each measurement takes
    #[arg(long, default_value = "2", value_name = "SECONDS", value_parser = seconds)]
    interval: Duration,
    /// Measure once and exit [default in a pipe, and with -o json]
    #[arg(long, conflicts_with = "watch")]
    once: bool,
    /// Keep measuring; with -o json, print one line for each time [default on a terminal]
    #[arg(short, long)]
    watch: bool,
    /// List every container
    #[arg(short, long)]
    all: bool,
}

/// The kernel counts a CPU's time in hundredths of a second, so a shorter interval would show only noise.
fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim_end_matches('s').parse().ok().filter(|seconds| (0.2..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("write a number of seconds from 0.2 to 3600")
}

struct Reading {
    report: Report,
    sample: Sample,
    threads: ThreadTimes,
    taken: Instant,
}

impl Reading {
    fn take(args: &Args) -> Result<Self> {
        let mut report = report::fetch(&args.state)?;
        let cgroups = CgroupFs::new(&report.cgroup_root);
        report::read_kubelets_cpus(&mut report, &cgroups);
        let taken = Instant::now();
        let sample = cgroups.sample(&report, &args.proc.proc_root);
        let threads = ThreadTimes::read(&report, &args.proc.proc_root);
        Ok(Self { report, sample, threads, taken })
    }

    fn load_since(&self, earlier: &Self) -> Load {
        let runs = self.threads.since(&earlier.threads, &self.report);
        Load::new(&self.report, &self.sample.since(&earlier.sample), &runs, self.taken - earlier.taken)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let is_screen = std::io::stdout().is_terminal() && args.output.output == Format::Text;
    let mut earlier = Reading::take(args)?;
    if args.once || !(args.watch || is_screen) {
        std::thread::sleep(args.interval);
        let load = Reading::take(args)?.load_since(&earlier);
        return args.output.show(&load, |load| draw_whole(load, args));
    }
    if is_screen {
        screen::redraw(&format!("Measuring for {:?}...\n", args.interval))?;
    }
    loop {
        std::thread::sleep(args.interval);
        let reading = match Reading::take(args) {
            Ok(reading) => reading,
            // corepin may be restarting. The next measurement covers the gap.
            Err(error) if is_screen => {
                screen::redraw(&screen::wrap("", &format!("{error:#}"), screen::width()))?;
                continue;
            }
            Err(error) => {
                crate::cli::note(&format!("{error:#}"));
                continue;
            }
        };
        let load = reading.load_since(&earlier);
        earlier = reading;
        match args.output.output {
            Format::Json => crate::cli::print_update(&(serde_json::to_string(&load)? + "\n"))?,
            Format::Text if is_screen => screen::redraw(&draw_to_fit(&load, args))?,
            Format::Text => crate::cli::print_update(&(draw_whole(&load, args) + "\n"))?,
        }
    }
}

fn draw_whole(load: &Load, args: &Args) -> String {
    let shared = if args.all { usize::MAX } else { SHARED_LISTED };
    draw::draw(load, draw::Rows { pinned: usize::MAX, shared, homes: shared }, screen::width())
}

/// Shortens the tables alike until the terminal shows the top of each.
fn draw_to_fit(load: &Load, args: &Args) -> String {
    let Some(height) = screen::height().filter(|_| !args.all) else { return draw_whole(load, args) };
    let mut rows = height;
    loop {
        let text = draw::draw(load, draw::Rows { pinned: rows, shared: rows, homes: rows }, screen::width());
        if text.lines().count() < height || rows <= 1 {
            return text;
        }
        rows -= 1;
    }
}
