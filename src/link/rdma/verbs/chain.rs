//! Turns requests into the linked list that `ibv_post_send` takes, in buffers that are reused.

use std::ptr;

use super::abi::{self, SendWr, Sge};
use crate::link::rdma::nic::WorkRequest;

#[derive(Default)]
pub struct Chain {
    links: Vec<SendWr>,
    ranges: Vec<Sge>,
}

impl Chain {
    /// Returns the head of the list, valid until the next call; NULL if there are no requests.
    pub fn build(&mut self, requests: &[WorkRequest]) -> *mut SendWr {
        self.ranges.clear();
        self.ranges.extend(requests.iter().map(|request| Sge {
            addr: request.local_address,
            length: request.length,
            lkey: request.local_key,
        }));
        self.links.clear();
        // Reserved first, so that the links do not move once they point at each other.
        self.links.reserve(requests.len());
        let (head, ranges) = (self.links.as_mut_ptr(), self.ranges.as_mut_ptr());
        self.links.extend(requests.iter().enumerate().map(|(index, request)| {
            let last = index + 1 == requests.len();
            SendWr {
                wr_id: request.id,
                next: if last { ptr::null_mut() } else { head.wrapping_add(index + 1) },
                sg_list: ranges.wrapping_add(index),
                // Some NICs read a range of length 0 as 2 GiB.
                num_sge: (request.length > 0).into(),
                opcode: if request.write { abi::IBV_WR_RDMA_WRITE } else { abi::IBV_WR_RDMA_READ },
                send_flags: if last { abi::IBV_SEND_SIGNALED } else { 0 },
                remote_addr: request.remote_address,
                rkey: request.remote_key,
                ..SendWr::default()
            }
        }));
        if requests.is_empty() { ptr::null_mut() } else { head }
    }

    /// How many requests are live after a post that stopped at `refused`. If the provider does not
    /// say where it stopped, all may be, and the NIC may still use their memory.
    pub fn accepted(&self, refused: *const SendWr) -> usize {
        self.links.iter().position(|link| ptr::eq(link, refused)).unwrap_or(self.links.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requests(count: u32) -> Vec<WorkRequest> {
        let request = |length| WorkRequest {
            id: u64::from(length),
            write: true,
            local_address: 0x1000,
            local_key: 1,
            remote_address: 0x2000,
            remote_key: 2,
            length,
        };
        (0..count).map(request).collect()
    }

    #[test]
    fn only_the_last_link_is_signalled_and_an_empty_one_has_no_range() {
        let mut chain = Chain::default();
        let mut next = chain.build(&requests(3));
        let mut seen = Vec::new();
        // SAFETY: the links and their ranges live in `chain`.
        while let Some((link, range)) = unsafe { next.as_ref().map(|link| (link, *link.sg_list)) } {
            seen.push((link.wr_id, link.num_sge, range.length, link.send_flags));
            next = link.next;
        }
        assert_eq!(seen, [(0, 0, 0, 0), (1, 1, 1, 0), (2, 1, 2, abi::IBV_SEND_SIGNALED)]);
    }

    #[test]
    fn a_refusal_that_names_no_request_leaves_all_live() {
        let mut chain = Chain::default();
        let head = chain.build(&requests(5));
        assert_eq!(chain.accepted(head), 0);
        assert_eq!(chain.accepted(head.wrapping_add(3)), 3);
        assert_eq!(chain.accepted(ptr::null()), 5);
    }

    #[test]
    fn the_buffers_are_reused() {
        let mut chain = Chain::default();
        let buffers = (chain.build(&requests(64)), chain.ranges.as_ptr());
        assert!(chain.build(&[]).is_null());
        assert_eq!((chain.build(&requests(64)), chain.ranges.as_ptr()), buffers);
    }
}
