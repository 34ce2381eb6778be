//! The Weir stream, as `docs/stream-protocol.md` describes it.

use serde::{Deserialize, Serialize};

use super::gpu_ring::{SLOT_MAX_BYTES, SLOTS};
use super::{Identity, Notice, encode_json};
use crate::base::error::{Result, error};

/// Read as an RPC length this is far above any limit, so both protocols can share a port.
pub const MAGIC: [u8; 8] = *b"WEIRSTRM";
pub const VERSION: u32 = 2;
pub const GREETING_MAX_BYTES: usize = 16 << 10;

pub const HEADER_BYTES: usize = 24;
const RUN_BYTES: usize = 24;
const PART_BYTES: usize = 32;
/// A verdict and a hash.
const HASHED_BYTES: usize = 9;
pub const ENTRIES_MAX: usize = 1024;
pub const PAYLOAD_MAX_BYTES: u64 = 1 << 20;
/// Asks for whatever is registered when the request arrives.
pub const NO_HORIZON: u64 = u64::MAX;
/// With this bit, the rest of a horizon is the number of the request whose arrival sets it.
pub const HORIZON_OF_REQUEST: u64 = 1 << 63;
/// That request is at most this far back, because it was still unanswered.
pub const UNANSWERED_MAX: u64 = 8192;

/// The initiator's first words.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub versions: Vec<u32>,
    pub name: String,
    pub identity: Identity,
    /// The target keeps one connection for each identity and channel: the one with the highest attempt.
    pub channel: u64,
    pub attempt: u64,
    /// The caller has another connection, so a busy target may refuse this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub extra: bool,

    /// Asks for the stream to run over RDMA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ring: Option<RingOffer>,
}

pub const RING_BYTES: u64 = 1 << 20;
pub const MARKS_BYTES: usize = 20;
pub const INLINE_MAX_BYTES: u32 = 16 << 10;

/// One side's queue pair, and the ring that the other side reads its bytes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingOffer {
    pub nic: String,
    pub far_nic: String,
    pub gid: String,
    pub lid: u16,
    pub mtu: u32,
    pub pair: u32,
    /// The sequence number of the first packet that the pair sends.
    pub psn: u32,
    pub address: u64,
    pub key: u32,
}

/// How many bytes of the stream a side has sent, and received, since the welcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub sent: u64,
    pub received: u64,
    /// The last this many of those sent follow the marks, and are not in the ring.
    pub inline: u32,
}

impl Marks {
    pub fn encode(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.sent.to_le_bytes());
        out.extend_from_slice(&self.received.to_le_bytes());
        out.extend_from_slice(&self.inline.to_le_bytes());
    }

    pub fn decode(bytes: &[u8; MARKS_BYTES]) -> Self {
        Self {
            sent: u64::from_le_bytes(field(bytes, 0)),
            received: u64::from_le_bytes(field(bytes, 8)),
            inline: u32::from_le_bytes(field(bytes, 16)),
        }
    }
}

/// The target's answer to a `Hello`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "answer", rename_all = "snake_case")]
pub enum Answer {
    /// Also confirms that the channel's earlier connections are closed.
    Welcome {
        version: u32,
        identity: Identity,
        epoch: u64,
        /// How long ago the epoch began. Absent in epoch 0.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        epoch_age_us: Option<u64>,
        horizon: u64,
        /// The target takes a job's age in a request.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        defers: bool,
        /// Present if the target takes up the hello's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ring: Option<RingOffer>,
    },
    Refusal {
        reason: String,
    },
}

pub fn encode_greeting(greeting: &impl Serialize) -> Vec<u8> {
    encode_greeting_with(MAGIC, greeting)
}

pub(super) fn encode_greeting_with(magic: [u8; 8], greeting: &impl Serialize) -> Vec<u8> {
    let json = encode_json(greeting);
    [&magic[..], &(json.len() as u32).to_le_bytes(), &json].concat()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read = 1,
    Write = 2,
    Notice = 3,
    Reply = 4,
    /// 5 is the goodbye.
    Check = 6,
    /// The reply to a check.
    Hashes = 7,
    /// From the target, unasked: it has closed the queue pairs of an attempt.
    QpsClosed = 8,
    /// From the target, unasked: how many NICs its metadata lists, since one has come late.
    Nics = 9,
    /// From the target, unasked: deferred jobs that began before this request may go on.
    Ready = 10,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub body_bytes: usize,
    /// In a read or a write: how many requests have been sent since its job began, with itself. With 0, the job does
    /// not wait for the target's GPUs.
    pub job_age: u16,
    /// In a read or a write: the slot of the GPU ring that has its payload, from 0.
    pub slot: Option<u8>,
    /// In a request, the newest generation it may touch. In a reply, the one that was applied.
    pub horizon: u64,
    /// By the target's clock for this connection. In a write, when it expires. In a reply, the time now.
    pub time_us: u64,
}

/// One slice of one descriptor. The whole range travels too, so that no part of a bad one is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub address: u64,
    pub length: u64,
    pub offset: u64,
    pub bytes: u32,
}

/// The target's result for one entry or notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Done = 0,
    NotRegistered = 1,
    NotAccessible = 2,
    Unregistered = 3,
    InboxFull = 4,
    Failed = 5,
    Protected = 6,
    /// The write came too late, and may be sent again.
    Expired = 7,
    /// The target waits for its GPU, and has touched nothing. The entry is to be sent again after a `Ready`.
    Deferred = 8,
    /// The GPU ring does not reach the target's memory. The entry is to be sent again with no slot.
    OutOfReach = 9,
}

impl Verdict {
    /// A code from a later release is a failure too.
    pub fn decode(code: u8) -> Self {
        let known = [
            Self::Done,
            Self::NotRegistered,
            Self::NotAccessible,
            Self::Unregistered,
            Self::InboxFull,
            Self::Failed,
            Self::Protected,
            Self::Expired,
            Self::Deferred,
            Self::OutOfReach,
        ];
        known.get(usize::from(code)).copied().unwrap_or(Self::Failed)
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}

impl Header {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let [low, high] = self.job_age.to_le_bytes();
        out.extend_from_slice(&[self.kind as u8, self.slot.map_or(0, |slot| slot + 1), low, high]);
        out.extend_from_slice(&(self.body_bytes as u32).to_le_bytes());
        out.extend_from_slice(&self.horizon.to_le_bytes());
        out.extend_from_slice(&self.time_us.to_le_bytes());
    }

    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self> {
        let (kind, body_max) = match field(bytes, 0) {
            [1, 0..=SLOTS, _, _] => (Kind::Read, ENTRIES_MAX * PART_BYTES),
            [2, 0..=SLOTS, _, _] => (Kind::Write, ENTRIES_MAX * PART_BYTES),
            [3, 0, 0, 0] => (Kind::Notice, 4 + Notice::MAX_BYTES),
            [4, 0, 0, 0] => (Kind::Reply, ENTRIES_MAX),
            [6, 0, 0, 0] => (Kind::Check, ENTRIES_MAX * PART_BYTES),
            [7, 0, 0, 0] => (Kind::Hashes, ENTRIES_MAX * HASHED_BYTES),
            [8, 0, 0, 0] => (Kind::QpsClosed, 8),
            [9, 0, 0, 0] => (Kind::Nics, 8),
            [10, 0, 0, 0] => (Kind::Ready, 8),
            start => return Err(error!(Protocol, "it sent a frame of the unknown kind {start:?}")),
        };
        let body_bytes = u32::from_le_bytes(field(bytes, 4)) as usize;
        if !(1..=body_max).contains(&body_bytes) {
            return Err(error!(
                Protocol,
                "it sent a {kind:?} frame of {body_bytes} bytes; the limit is {body_max}"
            ));
        }
        let [horizon, time_us] = [8, 16].map(|at| u64::from_le_bytes(field(bytes, at)));
        Ok(Self {
            kind,
            body_bytes,
            job_age: u16::from_le_bytes(field(bytes, 2)),
            slot: bytes[1].checked_sub(1),
            horizon,
            time_us,
        })
    }

    /// The most that its entries may total.
    pub fn payload_max_bytes(&self) -> u64 {
        if self.slot.is_some() { SLOT_MAX_BYTES } else { PAYLOAD_MAX_BYTES }
    }
}

/// Puts a job's age into the read or write that `frame` begins with.
#[inline]
pub fn set_job_age(frame: &mut [u8], job_age: u16) {
    frame[2..4].copy_from_slice(&job_age.to_le_bytes());
}

/// The same for a slot.
pub fn set_slot(frame: &mut [u8], slot: u8) {
    frame[1] = slot + 1;
}

/// For `QpsClosed`, `Nics` and `Ready`.
pub fn encode_announcement(out: &mut Vec<u8>, kind: Kind, number: u64) {
    Header { kind, body_bytes: 8, job_age: 0, slot: None, horizon: 0, time_us: 0 }.encode(out);
    out.extend_from_slice(&number.to_le_bytes());
}

pub fn decode_announcement(body: &[u8]) -> Result<u64> {
    body.try_into()
        .map(u64::from_le_bytes)
        .map_err(|_| error!(Protocol, "it sent an announcement that is cut short"))
}

/// Whole descriptors of one size, at evenly spaced addresses. Any two of a size make one.
struct Run {
    count: u32,
    bytes: u32,
    address: u64,
    step: u64,
}

impl Run {
    /// Gives whether it has taken the descriptor as its next.
    #[inline]
    fn take(&mut self, address: u64, bytes: u32) -> bool {
        let step = if self.count == 1 { address.wrapping_sub(self.address) } else { self.step };
        let is_next = bytes == self.bytes && address == self.address_of(step, self.count);
        if is_next {
            (self.count, self.step) = (self.count + 1, step);
        }
        is_next
    }

    #[inline]
    fn address_of(&self, step: u64, number: u32) -> u64 {
        self.address.wrapping_add(step.wrapping_mul(number.into()))
    }

    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        let words = [u64::from(self.count) | u64::from(self.bytes) << 32, self.address, self.step];
        out.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }
}

pub fn encode_request(
    out: &mut Vec<u8>,
    kind: Kind,
    horizon: u64,
    expiry_us: u64,
    entries: impl Iterator<Item = Entry>,
) {
    let (start, mut open) = (out.len(), None::<Run>);
    Header { kind, body_bytes: 0, job_age: 0, slot: None, horizon, time_us: expiry_us }.encode(out);
    for Entry { address, length, offset, bytes } in entries {
        let is_whole = offset == 0 && length == u64::from(bytes);
        if is_whole && open.as_mut().is_some_and(|run| run.take(address, bytes)) {
            continue;
        }
        open.take().inspect(|run| run.encode(out));
        if is_whole {
            open = Some(Run { count: 1, bytes, address, step: 0 });
        } else {
            // A part of a descriptor has a count of 0, its length in place of the step, and then its offset.
            Run { count: 0, bytes, address, step: length }.encode(out);
            out.extend_from_slice(&offset.to_le_bytes());
        }
    }
    open.inspect(|run| run.encode(out));
    let body_bytes = (out.len() - start - HEADER_BYTES) as u32;
    out[start + 4..start + 8].copy_from_slice(&body_bytes.to_le_bytes());
}

/// Each entry that comes out is a non-empty slice within its range. The range itself may still wrap.
pub fn decode_entries(mut body: &[u8], bytes_max: u64) -> Result<Vec<Entry>> {
    let broken = || {
        error!(
            Protocol,
            "it sent a request with a broken entry, or for over {ENTRIES_MAX} slices or {bytes_max} bytes"
        )
    };
    let (mut entries, mut payload_bytes) = (Vec::with_capacity(2 * body.len() / RUN_BYTES), 0);
    while !body.is_empty() {
        let record = body.split_off(..RUN_BYTES).ok_or_else(broken)?;
        let [count, bytes] = [0, 4].map(|at| u32::from_le_bytes(field(record, at)));
        let [address, step] = [8, 16].map(|at| u64::from_le_bytes(field(record, at)));
        let slices = count.max(1) as usize;
        if bytes == 0 || slices > ENTRIES_MAX - entries.len() {
            return Err(broken());
        }
        payload_bytes += slices as u64 * u64::from(bytes);
        if count > 0 {
            let run = Run { count, bytes, address, step };
            let entry = |number| Entry {
                address: run.address_of(step, number),
                length: bytes.into(),
                offset: 0,
                bytes,
            };
            entries.extend((0..count).map(entry));
            continue;
        }
        let offset =
            u64::from_le_bytes(field(body.split_off(..PART_BYTES - RUN_BYTES).ok_or_else(broken)?, 0));
        offset.checked_add(bytes.into()).filter(|&end| end <= step).ok_or_else(broken)?;
        entries.push(Entry { address, length: step, offset, bytes });
    }
    if payload_bytes > bytes_max { Err(broken()) } else { Ok(entries) }
}

pub fn encode_reply(out: &mut Vec<u8>, horizon: u64, time_us: u64, verdicts: &[Verdict]) {
    Header { kind: Kind::Reply, body_bytes: verdicts.len(), job_age: 0, slot: None, horizon, time_us }
        .encode(out);
    out.extend(verdicts.iter().map(|&verdict| verdict as u8));
}

/// `hashes` has one for each verdict that is `Done`.
pub fn encode_hashes(out: &mut Vec<u8>, horizon: u64, time_us: u64, verdicts: &[Verdict], hashes: &[u64]) {
    Header {
        kind: Kind::Hashes,
        body_bytes: verdicts.len() * HASHED_BYTES,
        job_age: 0,
        slot: None,
        horizon,
        time_us,
    }
    .encode(out);
    let mut hashes = hashes.iter();
    for &verdict in verdicts {
        let hash = if verdict == Verdict::Done { *hashes.next().expect("it has been hashed") } else { 0 };
        out.push(verdict as u8);
        out.extend_from_slice(&hash.to_le_bytes());
    }
}

/// Gives each entry's hash, or why it has none.
pub fn decode_hashes(body: &[u8]) -> Result<Vec<std::result::Result<u64, Verdict>>> {
    let (whole, []) = body.as_chunks::<HASHED_BYTES>() else {
        return Err(error!(Protocol, "it sent a part of a hash"));
    };
    let decode = |bytes: &[u8; HASHED_BYTES]| match Verdict::decode(bytes[0]) {
        Verdict::Done => Ok(u64::from_le_bytes(field(bytes, 1))),
        refusal => Err(refusal),
    };
    Ok(whole.iter().map(decode).collect())
}

pub fn encode_notice(out: &mut Vec<u8>, notice: &Notice) {
    Header {
        kind: Kind::Notice,
        body_bytes: 4 + notice.bytes(),
        job_age: 0,
        slot: None,
        horizon: 0,
        time_us: 0,
    }
    .encode(out);
    out.extend_from_slice(&(notice.name.len() as u32).to_le_bytes());
    out.extend_from_slice(&notice.name);
    out.extend_from_slice(&notice.text);
}

pub fn decode_notice(body: &[u8]) -> Result<Notice> {
    let (name, text) = body
        .split_first_chunk()
        .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize))
        .ok_or_else(|| error!(Protocol, "it sent a notice that is shorter than its name"))?;
    Ok(Notice { name: name.to_vec(), text: text.to_vec() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_entries(body: &[u8]) -> Result<Vec<Entry>> {
        super::decode_entries(body, PAYLOAD_MAX_BYTES)
    }

    fn request(entries: &[Entry]) -> Vec<u8> {
        let mut frame = Vec::new();
        encode_request(&mut frame, Kind::Write, 7, 8, entries.iter().copied());
        frame
    }

    /// Any change to these bytes needs a new version.
    #[test]
    fn version_2_has_these_bytes() {
        let entry = Entry { address: 0x1122, length: 0x30, offset: 0x10, bytes: 0x20 };
        let word = |value: u8| [value, 0, 0, 0, 0, 0, 0, 0];
        let whole = |address| Entry { address, length: 5, offset: 0, bytes: 5 };
        let entries = [entry, whole(10), whole(16), whole(22), whole(9), whole(8)];
        let header = [[2, 0, 0, 0, 80, 0, 0, 0], word(7), word(8)].concat();
        let part = [[0, 0, 0, 0, 0x20, 0, 0, 0], [0x22, 0x11, 0, 0, 0, 0, 0, 0], word(0x30), word(0x10)];
        let runs =
            [[3, 0, 0, 0, 5, 0, 0, 0], word(10), word(6), [2, 0, 0, 0, 5, 0, 0, 0], word(9), [0xff; 8]];
        let body = [part.concat(), runs.concat()].concat();
        assert_eq!(request(&entries), [&header[..], &body].concat());
        assert_eq!(decode_entries(&body).unwrap(), entries);

        let mut frame = Vec::new();
        encode_reply(&mut frame, 9, 10, &[Verdict::Done, Verdict::Expired]);
        assert_eq!(frame, [&[4, 0, 0, 0, 2, 0, 0, 0][..], &word(9), &word(10), &[0, 7]].concat());

        frame.clear();
        encode_hashes(&mut frame, 9, 10, &[Verdict::Unregistered, Verdict::Done], &[11]);
        let body = [&[3][..], &word(0), &[0], &word(11)].concat();
        assert_eq!(frame, [&[7, 0, 0, 0, 18, 0, 0, 0][..], &word(9), &word(10), &body].concat());
        assert_eq!(decode_hashes(&body).unwrap(), [Err(Verdict::Unregistered), Ok(11)]);

        let notice = Notice { name: b"a".into(), text: b"b\0".into() };
        frame.clear();
        encode_notice(&mut frame, &notice);
        assert_eq!(frame, [&[3, 0, 0, 0, 7, 0, 0, 0][..], &word(0), &word(0), b"\x01\0\0\0ab\0"].concat());
        assert_eq!(decode_notice(&frame[HEADER_BYTES..]).unwrap(), notice);

        let welcome = encode_greeting(&Answer::Welcome {
            version: VERSION,
            identity: Identity(255),
            epoch: 2,
            epoch_age_us: None,
            horizon: 3,
            defers: false,
            ring: None,
        });
        let json =
            br#"{"answer":"welcome","version":2,"identity":"000000000000000000000000000000ff","epoch":2,"horizon":3}"#;
        assert_eq!(welcome, [b"WEIRSTRM", &[json.len() as u8, 0, 0, 0][..], json].concat());
    }

    #[test]
    fn broken_frames_are_refused() {
        let good = Entry { address: 1, length: 1 << 30, offset: 0, bytes: 1 << 20 };
        assert!(decode_entries(&request(&[good])[HEADER_BYTES..]).is_ok());
        for entries in [
            &[Entry { bytes: 0, ..good }][..],
            &[Entry { length: 5, ..good }],
            &[Entry { offset: u64::MAX, length: u64::MAX, ..good }],
            &[good, Entry { bytes: 1, ..good }],
            &[Entry { length: 1, bytes: 1, ..good }; ENTRIES_MAX + 1],
        ] {
            assert!(decode_entries(&request(entries)[HEADER_BYTES..]).is_err(), "{entries:?}");
        }
        assert!(
            (1..PART_BYTES).all(|bytes| decode_entries(&request(&[good])[HEADER_BYTES..][..bytes]).is_err())
        );
        assert!(decode_entries(&[0xff; RUN_BYTES]).is_err());
        assert!(Header::decode(&field(&request(&[good; ENTRIES_MAX + 1]), 0)).is_err());
        assert!(Header::decode(&[9; HEADER_BYTES]).is_err());
        assert!(decode_hashes(&[0; HASHED_BYTES + 1]).is_err());
        assert!(decode_notice(&[9, 0, 0, 0, 1]).is_err());
    }
}
