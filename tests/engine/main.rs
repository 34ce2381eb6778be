//! What the C suite cannot reach: the Rust API, and faults that need a hand on the wire.

mod every_link;
mod node;
mod port;
mod replay;

use node::Node;

fn tcp(memory: Vec<u8>) -> Node {
    Node::new(&[("WEIR_SAME_HOST", "off")], memory)
}

fn shm(memory: Vec<u8>) -> Node {
    Node::new(&[], memory)
}

#[test]
fn a_fence_stops_old_writes_and_nothing_else() {
    every_link::a_fence_stops_old_writes_and_nothing_else(tcp, "tcp");
    every_link::a_fence_stops_old_writes_and_nothing_else(shm, "shm");
}

#[test]
fn memory_behind_a_device_is_staged() {
    for on_initiator in [true, false] {
        every_link::memory_behind_a_device_is_staged(tcp, on_initiator);
        every_link::memory_behind_a_device_is_staged(shm, on_initiator);
    }
}
