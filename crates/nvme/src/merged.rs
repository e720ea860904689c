//! Reads of neighbouring blocks into neighbouring memory, as a warp makes them, served as one.
//!
//! Linux would merge them too, but only after each had gone through the file system by itself.

use std::collections::HashMap;

use gpusluice_io::{Opcode, Reply, Request};

use crate::Status;
use crate::backend::Ticket;

/// A longer read would keep its first command waiting, and cost no less for each byte.
const LONGEST: usize = 128 << 10;

/// The tags of the reads that have been merged into another, by that one's tag.
#[derive(Default)]
pub(crate) struct Merged(HashMap<u64, Vec<u64>>);

impl Merged {
    /// Lengthens `last` by `next` if they are neighbours, and says whether it has.
    #[inline]
    pub(crate) fn absorb(&mut self, last: &mut Request, next: &Request) -> bool {
        let [namespace, next_namespace] = [last.tag, next.tag].map(|tag| Ticket::of(tag).namespace);
        let follows = last.range().end == next.offset
            && (last.opcode, next.opcode, namespace) == (Opcode::Read, Opcode::Read, next_namespace)
            && last.needed + next.needed <= LONGEST;
        let end = || Some(last.payload.contiguous()?.wrapping_add(last.needed));
        let Some(memory) = next.payload.contiguous().filter(|&start| follows && Some(start) == end()) else {
            return false;
        };
        last.payload.push(memory, next.needed);
        last.needed += next.needed;
        self.0.entry(last.tag).or_default().push(next.tag);
        true
    }

    /// Gives each read that was merged into one of `replies[first..]` the same outcome. Errors there must hold a [`Status`].
    pub(crate) fn answer(&mut self, replies: &mut Vec<Reply>, first: usize) {
        for place in first..replies.len() {
            if self.0.is_empty() {
                return;
            }
            let Reply { tag, range, outcome, .. } = &replies[place];
            let (range, outcome) = (range.clone(), outcome.as_ref().copied().map_err(Status::of_error));
            for tag in self.0.remove(tag).unwrap_or_default() {
                let outcome = outcome.map_err(Status::into_error);
                replies.push(Reply { tag, opcode: Opcode::Read, range: range.clone(), outcome });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use gpusluice_io::{Origin, Payload};

    use super::*;

    fn read(id: u16, block: u64, slot: usize) -> Request {
        let tag = Ticket { id, ..Ticket::default() }.tag();
        Request::new(tag, Opcode::Read, block * 512, Payload::of((4096 + slot * 512) as _, 512))
    }

    #[test]
    fn only_reads_that_touch_in_the_file_and_in_memory_are_merged_and_each_gets_the_outcome() {
        for outcome in [Ok(Origin::Direct), Err(Status::READ_ERROR)] {
            let (mut merged, mut last) = (Merged::default(), read(0, 7, 0));
            let elsewhere = Request { tag: Ticket { namespace: 1, ..Ticket::default() }.tag(), ..read(0, 8, 1) };
            let write = Request { opcode: Opcode::Write, ..read(1, 8, 1) };
            assert!(
                ![read(1, 9, 1), read(1, 8, 2), elsewhere, write].iter().any(|next| merged.absorb(&mut last, next))
            );
            let count =
                1 + (1..999).take_while(|&n| merged.absorb(&mut last, &read(n, 7 + n as u64, n.into()))).count();
            assert_eq!(
                (count * 512, last.range().start, last.needed, last.payload.len()),
                (LONGEST, 3584, LONGEST, LONGEST)
            );
            let mut replies = vec![last.reply(outcome.map_err(Status::into_error))];
            merged.answer(&mut replies, 0);
            let answers = replies
                .iter()
                .map(|it| (Ticket::of(it.tag).id, it.outcome.as_ref().copied().map_err(Status::of_error)));
            assert!(answers.eq((0..count as u16).map(|id| (id, outcome))) && merged.0.is_empty());
        }
    }
}
