//! The last step: which threads to take from the chosen cells.

use std::cmp::Reverse;

use super::Request;
use super::layout::{Core, Layout};
use crate::engine::model::CpuSet;
use crate::engine::model::policy::Smt;

struct Offer<'a> {
    core: &'a Core,
    free: usize,
    kept: usize,
    preferred: bool,
    growth: bool,
}

impl Offer<'_> {
    fn is_whole(&self) -> bool {
        self.free == self.core.cpus.len()
    }
}

/// Takes `count` CPUs of `pool`, `keep` among them. Earlier cells win ties.
pub(super) fn pick(
    layout: &Layout,
    cells: &[usize],
    pool: &CpuSet,
    keep: &CpuSet,
    count: usize,
    request: &Request<'_>,
) -> Option<CpuSet> {
    let cores = cells.iter().flat_map(|&cell| &layout.cores[layout.cells[cell].cores.clone()]);
    let offers = cores.map(|core| {
        let within = |set: &CpuSet| core.cpus.iter().filter(|&&cpu| set.contains(cpu) && pool.contains(cpu)).count();
        let (preferred, growth) = (within(request.preferred) > 0, within(request.growth) > 0);
        Offer { core, free: within(pool), kept: within(keep), preferred, growth }
    });
    let mut offers: Vec<Offer<'_>> = offers.filter(|offer| offer.free > offer.kept).collect();

    let mut taken = keep.clone();
    let mut need = count - keep.len();
    let mut take = |offer: &Offer<'_>, most: usize, need: &mut usize| {
        let enough = need.saturating_sub(most);
        for &cpu in &offer.core.cpus {
            if *need > enough && pool.contains(cpu) && !taken.contains(cpu) {
                taken.insert(cpu);
                *need -= 1;
            }
        }
    };

    if request.rules.smt == Smt::Spread {
        offers.sort_by_key(|offer| (!offer.is_whole(), !offer.preferred, offer.growth));
        for round in 0..layout.threads {
            offers.iter().filter(|offer| offer.kept <= round).for_each(|offer| take(offer, 1, &mut need));
        }
        return (need == 0).then_some(taken);
    }

    // Complete the cores that the container already has a part of, then add whole ones.
    offers.sort_by_key(|offer| (offer.kept == 0, Reverse(offer.core.cpus.len()), !offer.preferred, offer.growth));
    offers.retain(|offer| {
        let fits = (offer.kept > 0 || offer.is_whole()) && offer.free - offer.kept <= need;
        if fits {
            take(offer, usize::MAX, &mut need);
        }
        !fits
    });
    if need > 0 && request.rules.smt == Smt::Pack {
        // Use up stray threads before breaking another core.
        offers.sort_by_key(|offer| {
            (offer.kept == 0, offer.growth, offer.is_whole(), !offer.preferred, offer.free < need, offer.free)
        });
        offers.iter().for_each(|offer| take(offer, usize::MAX, &mut need));
    }
    (need == 0).then_some(taken)
}
