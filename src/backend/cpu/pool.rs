//! Threads for sections that last microseconds.
//!
//! The caller works too, and waits only for tasks that another thread has begun. So a thread that is asleep, or has
//! lost its core to another process, delays nobody.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::support::{Interrupted, Monitor};

/// How long a thread spins before it sleeps: longer than the gaps inside a pass, and short beside a time slice.
const SPIN: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub struct Task {
    pub index: usize,
    /// No two tasks run on one thread at a time.
    pub thread: usize,
}

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    monitor: Arc<dyn Monitor>,
    /// Held during a section, as the board has room for one.
    turn: Mutex<()>,
}

impl Pool {
    pub fn new(threads: usize, monitor: Arc<dyn Monitor>) -> Result<Self> {
        let mut pool = Self { board: Arc::default(), workers: Vec::new(), monitor, turn: Mutex::new(()) };
        for thread in 1..threads {
            let board = pool.board.clone();
            let worker = std::thread::Builder::new().name(format!("cpu-{thread}")).spawn(move || board.serve(thread));
            pool.workers.push(worker.with_context(|| format!("cannot start {threads} threads"))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs `count` tasks, unless the monitor calls them off. Tasks must not use the pool.
    pub fn run(&self, count: usize, work: impl Fn(Task) + Sync) -> Result<(), Interrupted> {
        let abandoned = AtomicBool::new(false);
        self.run_to_end(count, &|task| {
            if self.monitor.interrupted() { abandoned.store(true, SeqCst) } else { work(task) }
        });
        if abandoned.into_inner() { Err(Interrupted) } else { Ok(()) }
    }

    /// Runs one task for each chunk of `items`. The last chunk may be short.
    pub fn run_chunks<T: Send>(
        &self,
        items: &mut [T],
        size: usize,
        work: impl Fn(Task, &mut [T]) + Sync,
    ) -> Result<(), Interrupted> {
        let length = items.len();
        let items = Divided::new(items);
        self.run(length.div_ceil(size), |task| {
            // SAFETY: each index is handed out once, and the chunks do not overlap.
            work(task, unsafe { items.part(task.index * size..length.min((task.index + 1) * size)) })
        })
    }

    /// Runs `count` tasks, whatever the monitor says.
    pub fn run_to_end(&self, count: usize, work: &(dyn Fn(Task) + Sync)) {
        if count < 2 || self.workers.is_empty() {
            return (0..count).for_each(|index| work(Task { index, thread: 0 }));
        }
        let _turn = lock(&self.turn);
        let (board, section) = (&self.board, Section { count, work });
        board.section.store(std::ptr::from_ref(&section).cast_mut().cast(), SeqCst);
        board.unfinished.store(count, SeqCst);
        board.unclaimed.store(count as isize, SeqCst);
        board.posted.notify();
        board.work(0);
        board.finished.wait_until(|| board.unfinished.load(SeqCst) == 0);
        assert!(!board.panicked.swap(false, SeqCst), "a CPU task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.board.posted.notify();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

struct Section<'a> {
    count: usize,
    work: &'a (dyn Fn(Task) + Sync),
}

#[derive(Default)]
struct Board {
    section: AtomicPtr<Section<'static>>,
    /// Falls below zero when several threads reach for the last task.
    unclaimed: AtomicIsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
    posted: Signal,
    finished: Signal,
}

impl Board {
    fn serve(&self, thread: usize) {
        while !self.closed.load(SeqCst) {
            self.work(thread);
            self.posted.wait_until(|| self.unclaimed.load(SeqCst) > 0 || self.closed.load(SeqCst));
        }
    }

    fn work(&self, thread: usize) {
        let mut done = 0;
        while let left @ 1.. = self.unclaimed.fetch_sub(1, SeqCst) {
            // SAFETY: a section is posted before its tasks can be claimed, and its owner does not return, even if a
            // task panics, until this claim has been reported below.
            let section = unsafe { &*self.section.load(SeqCst) };
            let task = Task { index: section.count - left as usize, thread };
            if catch_unwind(AssertUnwindSafe(|| (section.work)(task))).is_err() {
                self.panicked.store(true, SeqCst);
            }
            done += 1;
        }
        if done > 0 && self.unfinished.fetch_sub(done, SeqCst) == done {
            self.finished.notify();
        }
    }
}

/// A condition variable that costs no system call while nobody sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        let began = Instant::now();
        while began.elapsed() < SPIN {
            for _ in 0..64 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            // The thread that we wait for may need this very core.
            std::thread::yield_now();
        }
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.condvar.wait_while(lock(&self.mutex), |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.condvar.notify_all();
        }
    }
}

/// The pool reports a task's panic itself, so a poisoned lock tells nothing new.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A slice of which several tasks write different parts.
pub struct Divided<'a, T> {
    items: *mut [T],
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: all that a shared reference gives is `part`, whose callers promise exclusive access to what they take.
unsafe impl<T: Send> Sync for Divided<'_, T> {}

impl<'a, T> Divided<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { items, borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps `range` may be alive.
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.items.len());
        // SAFETY: the range lies in the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.items.cast::<T>().add(range.start), range.len()) }
    }
}
