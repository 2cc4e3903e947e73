//! Reads and hashes on several cores, since a run's start or end waits for that.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

/// More would only wait for the disk.
const MOST_THREADS: usize = 8;
const WORTH_A_THREAD: u64 = 2 << 20;
/// Opening a file takes about as long as hashing so many bytes.
const OPENING: u64 = 32 << 10;

/// The results are in the order of the items. `bytes` is how many they have together.
pub fn on_all_cores<I: Sync, T: Send>(
    items: &[I],
    bytes: u64,
    work: impl Fn(&I) -> io::Result<T> + Sync,
) -> io::Result<Vec<T>> {
    let useful = (bytes.saturating_add(items.len() as u64 * OPENING) / WORTH_A_THREAD).min(items.len() as u64) as usize;
    if useful < 2 {
        return items.iter().map(work).collect();
    }
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(useful);
    let next = AtomicUsize::new(0);
    let share = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let done = taken.map_while(|number| Some(work(items.get(number)?).map(|result| (number, result))));
        done.collect::<io::Result<Vec<_>>>().inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    thread::scope(|scope| {
        // A job may have used up all the processes that its user may have.
        let helpers: Vec<_> = (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, share)).collect();
        let mut all = share()?;
        for helper in helpers {
            all.extend(helper.join().expect("hashing does not panic")?);
        }
        all.sort_unstable_by_key(|(number, _)| *number);
        Ok(all.into_iter().map(|(_, result)| result).collect())
    })
}

/// The offsets and lengths that divide a file. An empty one has one.
pub fn stretches(size: u64, length: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..size.max(1)).step_by(length as usize).map(move |offset| (offset, length.min(size - offset)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_their_order_and_one_failure_is_that_of_all() {
        let items: Vec<u64> = (0..10_000).collect();
        assert_eq!(on_all_cores(&items, 0, |item| Ok(*item)).unwrap(), items);
        for bad in [0, 5000, 9999] {
            let work = |item: &u64| if *item == bad { Err(io::Error::other("bad")) } else { Ok(()) };
            assert_eq!(on_all_cores(&items, 0, work).unwrap_err().to_string(), "bad");
        }
    }
}
