//! What the tests, benchmarks, fuzz targets, the `weir` command and the Python module use of the crate.
//!
//! Each path is the item's own, under `internal`. None of it is stable.

pub mod base {
    pub mod allocation { pub use crate::base::allocation::{copy, push, reserve, with_capacity}; }
    pub mod counters { pub use crate::base::counters::Counters; }
    pub mod error { pub use crate::base::error::{Error, ErrorKind, Result}; }
    pub mod interrupt { pub use crate::base::interrupt::{Answer, scope}; }
    pub mod logging { pub use crate::base::logging::{set_sink, start}; }
    pub mod metrics { pub use crate::base::metrics::{Figures, GONE_PEERS_STAY, LinkKind, PEERS_MAX, Tie}; }
    pub mod name { pub use crate::base::name::Name; }
    pub mod promise { pub use crate::base::promise::Promise; }
    pub mod settings { pub use crate::base::settings::Settings; }
    pub mod sync { pub use crate::base::sync::lock; }
    pub mod sys { pub use crate::base::sys::{EventFd, Socket, check, reset_on_close, spawn_thread, vector, write_to_standard_error}; }
}

pub mod directory {
    pub use crate::directory::{Directory, Found};
    pub mod crypto { pub use crate::directory::crypto::provider; }
    pub mod gate { pub use crate::directory::gate::Gate; }
    pub mod shares { pub use crate::directory::shares::Sender; }
    pub mod store {
        pub use crate::directory::store::{RedisLogin, Store, open};
        pub mod resp { pub use crate::directory::store::resp::read; }
    }
}

pub mod engine {
    pub use crate::engine::{
        BATCH_TASKS_MAX, Batch, Call, Engine, Layer, Pieces, Pool, Request, Span, Spans, Strided,
        TaskState, cannot_start, check_notice_size, find_nics,
    };
}

pub mod ffi {
    pub mod boundary { pub use crate::ffi::boundary::catching_panics; }
    pub mod codes { pub use crate::ffi::codes::negative; }
    pub mod handles { pub use crate::ffi::handles::{destroy, destroy_all, get, insert}; }
}

pub mod flow { pub use crate::flow::{Tracked, Verifying}; }

pub mod link {
    pub mod mooncake_tcp {
        pub use crate::link::mooncake_tcp::Dialect;
        pub mod initiator { pub use crate::link::mooncake_tcp::initiator::Initiator; }
        pub mod target { pub use crate::link::mooncake_tcp::target::Target; }
    }
    pub mod machine { pub use crate::link::machine::{Carrier, Pace, StateMachine}; }
    pub mod own { pub use crate::link::own::Own; }
    pub mod path { pub use crate::link::path::Listener; }
    pub mod pipe { pub use crate::link::pipe::{Needs, Pipe}; }
    pub mod rdma {
        pub mod discover { pub use crate::link::rdma::discover::Discovered; }
        pub mod nic { pub use crate::link::rdma::nic::*; }
        pub mod pipe { pub use crate::link::rdma::pipe::{RdmaPipe, Rings}; }
        pub mod verbs { pub use crate::link::rdma::verbs::{device_names, open}; }
    }
    pub mod remote { pub use crate::link::remote::RemoteMap; }
    pub mod shm { pub use crate::link::shm::{ShmPipe, create_memory}; }
    pub mod stream {
        pub mod greeting { pub use crate::link::stream::greeting::{Caller, Welcomed}; }
        pub mod initiator { pub use crate::link::stream::initiator::Initiator; }
        pub mod target { pub use crate::link::stream::target::{Inbox, Served, Target}; }
    }
    pub mod tcp { pub use crate::link::tcp::TcpPipe; }
    pub mod job { pub use crate::link::job::{Descriptor, HoldId, Job, Outcomes}; }
}

pub mod memory {
    pub use crate::memory::{
        Bindings, Device, DeviceCopy, Direction, DmaBuf, Exposure, Lent, PinnedMemory, RegionSpec,
        RegionTable, Staging, check_region_count, StreamName,
    };
}

#[cfg(feature = "cli")]
pub mod tool { pub use crate::tool::main; }

pub mod wire {
    pub use crate::wire::{Identity, Notice, Op, encode_json};
    pub mod metadata {
        pub use crate::wire::metadata::{Buffer, SegmentMetadata, Device, Extension, decode_gid, encode_gid};
    }
    pub mod handshake { pub use crate::wire::handshake::{Handshake, split_nic_path}; }
    pub mod mooncake_tcp { pub use crate::wire::mooncake_tcp::{ACCEPTED, REFUSED, Request}; }
    pub mod record { pub use crate::wire::record::RpcMeta; }
    pub mod refusal { pub use crate::wire::refusal::Refusal; }
    pub mod rpc {
        pub use crate::wire::rpc::{
            Kind, LENGTH_BYTES, Notify, decode_json, decode_kind, decode_length, decode_refusal, encode,
            encode_refusal,
        };
    }
    pub mod stream {
        pub use crate::wire::stream::{
            Answer, Entry, Hello, Kind, Marks, NO_HORIZON, RING_BYTES, VERSION, Verdict, encode_greeting,
            encode_hashes, encode_notice, encode_reply, encode_request, set_slot,
        };
    }
    pub mod topology { pub use crate::wire::topology::Topology; }
}
