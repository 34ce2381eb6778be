//! An engine's NICs. Each gets the next place when it first opens, and keeps that while its device comes and goes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::lookup::Lookup;
use super::nic::{Nic, NicInfo};
use super::rail::{Context, Firmware, NicQueue, Rail};
use super::reconnect::Reconnector;
use super::sysfs::Sysfs;
use crate::base::error::{Result, error};
use crate::base::promise::Promise;
use crate::base::runtime::Runtime;
use crate::base::sync::lock;
use crate::directory::Directory;
use crate::link::worker::Worker;
use crate::wire::metadata::{Extension, SegmentMetadata};

pub struct Places {
    /// One for each NIC that is wanted. The filled ones come first.
    all: Box<[OnceLock<Place>]>,
    filling: Mutex<()>,
    /// For each NIC that is wanted, by name.
    pub doubts: BTreeMap<String, Arc<Doubt>>,
    context: Context,
    runtime: Runtime,
    directory: Arc<Directory>,
}

pub struct Place {
    pub index: usize,
    pub name: String,
    /// As of when it last worked.
    pub info: Mutex<NicInfo>,
    /// It holds the device, unless that has gone.
    pub lookup: Lookup,
    pub rail: Arc<Worker<Rail>>,
    firmware: Arc<Firmware>,
}

impl Place {
    /// Comes before the rail gets a path.
    pub fn start_threads(&self) -> Result<()> {
        self.firmware.start().and_then(|()| self.rail.start())
    }
}

/// Raised by a rail when its NIC needs looking at.
#[derive(Default)]
pub struct Doubt(Mutex<Promise<()>>);

impl Doubt {
    pub fn raise(&self) {
        lock(&self.0).set(());
    }

    pub fn clear(&self) {
        *lock(&self.0) = Promise::default();
    }

    pub async fn raised(&self) {
        let promise = lock(&self.0).clone();
        promise.get().await;
    }
}

impl Places {
    pub fn new<'a>(
        names: impl Iterator<Item = &'a str>,
        context: Context,
        runtime: Runtime,
        directory: Arc<Directory>,
    ) -> Self {
        let names = Vec::from_iter(names);
        let doubts = names.iter().map(|&name| (name.into(), Arc::default())).collect();
        let all = names.iter().map(|_| OnceLock::new()).collect();
        Self { all, filling: Mutex::default(), doubts, context, runtime, directory }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn filled(&self) -> impl Iterator<Item = &Place> {
        self.all.iter().map_while(OnceLock::get)
    }

    pub fn at(&self, index: usize) -> &Place {
        self.all[index].get().expect("a place is never emptied")
    }

    pub fn named(&self, name: &str) -> Option<&Place> {
        self.filled().find(|place| place.name == name)
    }

    /// Gives a rail to a wanted NIC that has none. One that routers can find at any moment needs its threads first.
    pub fn fill(&self, nic: Arc<dyn Nic>, starts_threads: bool) -> Result<&Place> {
        // Before the lock, so that a device that hangs keeps no other out.
        let queue = NicQueue::open(nic.clone(), &self.context.settings)?;
        let (_filling, own) = (lock(&self.filling), &self.context.own);
        let (index, info, lookup) = (self.filled().count(), nic.info().clone(), Lookup::new(nic.clone()));
        let caller = Arc::new(SegmentMetadata {
            name: own.name.clone(),
            protocol: "rdma".into(),
            weir: Some(Extension { identity: own.identity, host: None }),
            ..SegmentMetadata::default()
        });
        let directory = self.directory.clone();
        let reconnector =
            Arc::new(Reconnector { rail: OnceLock::new(), lookup: lookup.clone(), directory, caller });
        let mut rail =
            Rail::new(index, queue, self.context.clone(), reconnector.clone().runner(self.runtime.clone()))?;
        let doubt = self.doubts[&info.name].clone();
        rail.report_doubts_to(Box::new(move || doubt.raise()));
        let firmware = rail.firmware();
        let rail = Worker::new("weir-rdma", rail)
            .map_err(|why| error!(Internal, "cannot make an eventfd: {why}"))?;
        reconnector.rail.get_or_init(|| Arc::downgrade(&rail));
        if let Some(node) = info.numa_node {
            rail.keep_on(&Sysfs::default().cpus_of(node));
        }
        let place = Place { index, name: info.name.clone(), info: info.into(), lookup, rail, firmware };
        if starts_threads {
            place.start_threads()?;
        }
        Ok(self.all[index].get_or_init(|| place))
    }
}
