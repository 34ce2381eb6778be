//! Loom models of completion: `batch.rs` itself, compiled again on loom's primitives.

#[allow(dead_code, clippy::duplicate_mod)]
#[path = "batch.rs"]
mod batch;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use loom::thread::spawn;

use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::model::{self as sync, Byte};
use crate::link::job::Outcomes;
use batch::{Batch, TaskState};
use notices::{Announcement, Peer};

/// What a batch uses of its engine, and the memory that its two tasks fill.
#[derive(Default)]
struct Engine {
    counters: Counters,
    runtime: Runtime,
    memory: [Byte; 2],
    notices_sent: Byte,
    withholding: std::sync::Mutex<std::collections::BTreeMap<u64, std::sync::Weak<Batch>>>,
}

#[derive(Clone, Default)]
struct Runtime;

mod notices {
    pub struct Peer {
        pub key: u64,
    }

    pub struct Announcement {
        pub peer: Peer,
        pub incarnation: (),
        pub notice: &'static str,
    }
}

impl Runtime {
    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        spawn(move || assert!(pin!(task).poll(&mut Context::from_waker(Waker::noop())).is_ready()));
    }
}

impl Engine {
    async fn send_notice(&self, _: &Peer, _: &str, _: Option<()>) -> Result<()> {
        assert!(self.memory.iter().all(|byte| byte.read() == 1), "a notice overtook its data");
        self.notices_sent.write(self.notices_sent.read() + 1);
        Ok(())
    }

    fn assert_each_task_ended_once(&self) {
        let count = |counter| self.counters.get(counter);
        assert_eq!(count(Counter::DescriptorsCompleted) + count(Counter::DescriptorsFailed), 2);
        assert_eq!(count(Counter::DescriptorsWaiting), 0);
    }
}

/// Two links each fill a byte and end its task, the second with `failure`.
fn start(with_notice: bool, failure: Option<Error>) -> (Arc<Engine>, Arc<Batch>) {
    let engine = Arc::new(Engine::default());
    let batch = Batch::new(&engine, 2);
    let notice =
        with_notice.then_some(Announcement { peer: Peer { key: 0 }, incarnation: (), notice: "done" });
    batch.add(2, [1, 1].into_iter(), notice).unwrap();
    for (task, failure) in [(0, None), (1, failure)] {
        let (engine, batch) = (engine.clone(), batch.clone());
        spawn(move || {
            engine.memory[task as usize].write(1);
            batch.end(&mut [task].into_iter(), failure);
        });
    }
    (engine, batch)
}

#[test]
fn completed_means_the_bytes_are_in_place_and_a_waiter_wakes() {
    loom::model(|| {
        let (engine, batch) = start(false, None);
        if batch.poll(0) != Ok(TaskState::Waiting) {
            assert_eq!(engine.memory[0].read(), 1);
        }
        assert_eq!(batch.wait(None), Some(Ok(())));
        assert!(engine.memory.iter().all(|byte| byte.read() == 1));
        engine.assert_each_task_ended_once();
    });
}

#[test]
fn a_batch_fails_only_once_every_link_is_done_with_its_memory_and_sends_no_notice() {
    loom::model(|| {
        let (engine, batch) = start(true, Some(error!(Cancelled, "it was cancelled")));
        if batch.poll_all() == TaskState::Waiting {
            batch.wait(None).unwrap().unwrap_err();
        }
        engine.memory.iter().for_each(|byte| byte.write(0));
        assert!(matches!(batch.poll_all(), TaskState::Failed(_)));
        assert_eq!(engine.notices_sent.read(), 0);
    });
}

#[test]
fn a_notice_follows_all_the_data_once_and_a_cancel_may_race_it() {
    loom::model(|| {
        let (engine, batch) = start(true, None);
        batch.end_announcing(|_| true, Some(&error!(Cancelled, "it was cancelled")));
        match batch.wait(None).unwrap() {
            Ok(()) => assert_eq!(engine.notices_sent.read(), 1),
            Err(why) => assert_eq!(why.kind(), ErrorKind::Cancelled),
        }
        engine.assert_each_task_ended_once();
    });
}
