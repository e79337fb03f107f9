//! The sets of NUMA nodes worth ranking: only those of the smallest size that holds the request.

use super::layout::Layout;

/// Up to this many sets are all tried, which covers every machine of eight nodes.
const EXHAUSTIVE: usize = 128;
/// Bounds the work spent on growing sets from seeds, in distance look-ups.
const SEED_BUDGET: usize = 2048;

/// Calls `visit` with sets of domains that include `forced` and whose `room` adds up to `need`.
/// All have the same, smallest possible size.
pub(super) fn smallest_sets(
    layout: &Layout,
    room: &[usize],
    forced: &[usize],
    need: usize,
    visit: &mut dyn FnMut(&[usize]),
) {
    let need = need.saturating_sub(forced.iter().map(|&domain| room[domain]).sum());
    let mut others: Vec<usize> = (0..room.len()).filter(|d| room[*d] > 0 && !forced.contains(d)).collect();
    others.sort_by_key(|&domain| std::cmp::Reverse(room[domain]));
    let (mut size, mut total) = (0, 0);
    while total < need {
        let Some(&domain) = others.get(size) else { return };
        total += room[domain];
        size += 1;
    }

    let mut set = forced.to_vec();
    if size <= 1 || subsets_at_most(others.len(), size, EXHAUSTIVE) {
        return every_set(&others, room, size, need, &mut set, visit);
    }
    // Too many to try: from a few seeds, swap the roomiest nodes for nearer ones while the request still fits.
    let cost = (size + forced.len()).pow(2) + room.len();
    let seeds = if forced.is_empty() { &others[..] } else { forced };
    for &seed in seeds.iter().take((SEED_BUDGET / cost).max(1)) {
        let mut fallback = others[..size].to_vec();
        let mut slack = total - need;
        set.truncate(forced.len());
        for &near in layout.domains[seed].nearest.iter().filter(|d| room[**d] > 0 && !forced.contains(d)) {
            let Some(&smallest) = fallback.last() else { break };
            if let Some(position) = fallback.iter().position(|&domain| domain == near) {
                fallback.remove(position);
            } else if room[smallest] <= room[near] + slack {
                slack = slack + room[near] - room[smallest];
                fallback.pop();
            } else {
                continue;
            }
            set.push(near);
        }
        visit(&set);
    }
}

/// `from` is sorted by falling room, so the first start that cannot reach `need` ends the loop.
fn every_set(
    from: &[usize],
    room: &[usize],
    size: usize,
    need: usize,
    set: &mut Vec<usize>,
    visit: &mut dyn FnMut(&[usize]),
) {
    if size == 0 {
        return visit(set);
    }
    for (start, best) in from.windows(size).enumerate() {
        if best.iter().map(|&domain| room[domain]).sum::<usize>() < need {
            break;
        }
        set.push(best[0]);
        every_set(&from[start + 1..], room, size - 1, need.saturating_sub(room[best[0]]), set, visit);
        set.pop();
    }
}

/// Whether trying every subset is cheap. Large subsets cost more to rank, so they count for more.
fn subsets_at_most(of: usize, size: usize, limit: usize) -> bool {
    let mut count = size.div_ceil(8).pow(2);
    (0..size.min(of - size)).all(|step| {
        count = count * (of - step) / (step + 1);
        count <= limit
    })
}
