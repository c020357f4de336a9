//! Plans the moves that even out each resource's watches over the backends.

use std::collections::BTreeMap;

/// A watch as the plan sees it. Backends are indices into the weights.
#[derive(Clone, Copy)]
pub struct Placed {
    pub topic: u64,
    pub backend: usize,
    pub movable: bool,
}

/// At most `most` pairs of an index into `watches` and the backend for it. Each move makes its resource more even,
/// or leaves it as it is and makes the totals more even, so the moves come to an end.
pub fn plan(watches: &[Placed], weights: &[u32], most: usize) -> Vec<(usize, usize)> {
    let mut totals = vec![0; weights.len()];
    let mut topics = BTreeMap::<u64, Vec<u64>>::new();
    for watch in watches {
        totals[watch.backend] += 1;
        topics.entry(watch.topic).or_insert_with(|| vec![0; weights.len()])[watch.backend] += 1;
    }
    // What one more watch on a backend adds to the sum of count² / weight, which is least when shares match weights.
    let cost = |count: u64, backend: usize| (2 * count + 1) as f64 / f64::from(weights[backend].max(1));
    let mut moves = Vec::new();
    for (index, watch) in watches.iter().enumerate().filter(|(_, watch)| watch.movable) {
        let Some(counts) = topics.get_mut(&watch.topic).filter(|_| moves.len() < most) else { break };
        let from = watch.backend;
        counts[from] -= 1;
        totals[from] -= 1;
        let price = |backend: usize| (cost(counts[backend], backend), cost(totals[backend], backend));
        let to = (0..weights.len()).fold(from, |best, other| if price(other) < price(best) { other } else { best });
        counts[to] += 1;
        totals[to] += 1;
        moves.extend((to != from).then_some((index, to)));
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settle(mut watches: Vec<Placed>, weights: &[u32]) -> Vec<Placed> {
        for _ in 0..100 {
            let moves = plan(&watches, weights, 5);
            if moves.is_empty() {
                return watches;
            }
            moves.into_iter().for_each(|(index, to)| watches[index].backend = to);
        }
        panic!("the moves never end");
    }

    fn counts(watches: &[Placed], topic: Option<u64>) -> [usize; 3] {
        let of_topic = || watches.iter().filter(|watch| topic.is_none_or(|topic| watch.topic == topic));
        [0, 1, 2].map(|backend| of_topic().filter(|watch| watch.backend == backend).count())
    }

    fn on(backend: usize, topic: u64, count: usize) -> Vec<Placed> {
        vec![Placed { topic, backend, movable: true }; count]
    }

    #[test]
    fn each_resource_is_spread_even_where_the_totals_already_are() {
        let watches = settle([on(0, 1, 6), on(1, 1, 6), on(2, 2, 6)].concat(), &[1, 1, 1]);
        assert_eq!((counts(&watches, Some(1)), counts(&watches, Some(2))), ([4, 4, 4], [2, 2, 2]));
    }

    #[test]
    fn lone_watches_are_spread_too() {
        assert_eq!(counts(&settle((0..9).flat_map(|topic| on(0, topic, 1)).collect(), &[1, 1, 1]), None), [3, 3, 3]);
    }

    #[test]
    fn shares_follow_weights() {
        assert_eq!(counts(&settle(on(0, 1, 40), &[1, 1, 2]), None), [10, 10, 20]);
    }

    #[test]
    fn an_even_pool_is_left_alone() {
        assert!(plan(&[on(0, 1, 2), on(1, 1, 1), on(2, 1, 1)].concat(), &[1, 1, 1], 9).is_empty());
    }
}
