//! Memory, threads and interrupts.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;
use crate::backend::cpu::pool::Pool;
use crate::support::{Interrupted, Monitor, Refusal};

#[test]
fn the_footprint_is_what_is_held_and_only_caches_grow() {
    let device = device("portable", 3);
    let blueprint = Builder::model(0, 1024);
    let (small, large) = (device.footprint(&blueprint).unwrap(), device.footprint(&Builder::model(0, 2048)).unwrap());
    let cache = blueprint.caches[0];
    let token_bytes = 2 * cache.kv_heads * (cache.head_size + cache.head_size.next_multiple_of(16));
    assert_eq!(large, Footprint { caches: small.caches + 1024 * token_bytes as u64, ..small });
    assert_eq!(device.load(blueprint).unwrap().peak_bytes(), small.total());
}

#[test]
fn a_context_that_no_machine_holds_is_an_error() {
    let error = device("portable", 1).load(Builder::model(0, 1 << 60)).err().unwrap();
    assert!(error.to_string().contains("out of memory"), "{error}");
}

#[test]
fn a_pass_beyond_the_context_is_an_error() {
    let mut backend = device("portable", 1).load(Builder::model(0, 10)).unwrap();
    let error = backend.run(PREFILL, &Pass::new(8, Rows::Consecutive(3))).unwrap_err();
    assert_eq!(error.to_string(), "11 tokens exceed the context of 10");
}

#[test]
fn an_unknown_variant_is_refused() {
    let error = device("portable", 1).with_variant("sse").err().unwrap();
    assert!(error.is::<Refusal>() && error.to_string().ends_with("portable"), "{error}");
}

/// Interrupts once it has been asked so many times.
struct Countdown(AtomicUsize);

impl Monitor for Countdown {
    fn interrupted(&self) -> bool {
        self.0.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_err()
    }
}

#[test]
fn an_interrupt_ends_a_pass_at_any_point_and_spoils_nothing() {
    let monitor = Arc::new(Countdown(AtomicUsize::new(usize::MAX)));
    let mut backend = CpuDevice::new(2, Checks::POISONED, monitor.clone()).load(Builder::model(1, 10)).unwrap();
    let inputs = numbers(3 * WIDTH, &mut StdRng::seed_from_u64(1));
    monitor.0.store(usize::MAX, SeqCst);
    let expected = forward(&mut *backend, 0, Rows::Consecutive(3), &inputs);
    let polls = usize::MAX - monitor.0.load(SeqCst);
    assert!(polls > 20);
    for patience in 0..polls {
        monitor.0.store(patience, SeqCst);
        assert!(backend.run(PREFILL, &Pass::new(0, Rows::Consecutive(3))).unwrap_err().is::<Interrupted>());
        monitor.0.store(usize::MAX, SeqCst);
        backend.reset(SEQUENCE, 0).unwrap();
        assert!(bits(&forward(&mut *backend, 0, Rows::Consecutive(3), &inputs)) == bits(&expected));
    }
}

#[test]
fn the_pool_runs_each_task_once() {
    let pool = Pool::new(4, Arc::new(Silent)).unwrap();
    for section in 0..20_000 {
        let mut visits = vec![0; section % 23];
        pool.run_chunks(&mut visits, 2, |task, chunk| chunk.iter_mut().for_each(|visit| *visit += task.index + 1))
            .unwrap();
        assert!(visits.iter().enumerate().all(|(at, &visit)| visit == at / 2 + 1));
    }
}
