//! The mapped route: kernels load from the page cache itself, through a registered read-only mapping of each file.

use gpusluice_device::Device;
use gpusluice_pagecache::{Residency, page_bytes};

use super::members::{Member, Members, changed};
use crate::Result;
use crate::budget::Budget;
use crate::pinning::PinnedPages;
use crate::refusal::Refusal;

/// Below this share, mapping would read too much of a file that a kernel may hardly touch.
const RESIDENT_ENOUGH: f64 = 0.98;

/// Each file's pages, and how far into the first of them its bytes start. None for an empty file.
#[derive(Debug)]
pub(super) struct Mapped(Vec<Option<(PinnedPages, u64)>>);

pub(super) fn is_resident(members: &Members) -> bool {
    members.list.iter().map(|member| &member.extent).all(|extent| {
        let share = || Residency::of(&extent.file).share(&extent.file, extent.range.clone());
        extent.range.is_empty() || share().is_some_and(|share| share.resident >= RESIDENT_ENOUGH)
    })
}

impl Mapped {
    pub(super) fn new(device: Device, members: &Members, pinned: Option<u64>) -> std::result::Result<Self, Refusal> {
        let budget = Budget::new(pinned);
        // All are charged before any is pinned, since pinning is slow.
        let charge = |member: &Member| budget.charge(member.extent.range.end - member.extent.range.start);
        let charges: Vec<_> = members
            .list
            .iter()
            .map(charge)
            .collect::<Option<_>>()
            .ok_or_else(|| Refusal::over(&budget, members.len))?;
        let pin = |(member, charge): (&Member, _)| {
            let range = &member.extent.range;
            let skipped = range.start % page_bytes();
            let pages = (!range.is_empty())
                .then(|| PinnedPages::new(&member.extent.file, range.start - skipped..range.end, device, charge));
            Ok(pages.transpose()?.inspect(|pages| pages.mapping().arm()).map(|pages| (pages, skipped)))
        };
        members.list.iter().zip(charges).map(pin).collect::<std::result::Result<_, _>>().map(Self)
    }

    /// Where a kernel finds the first byte of member `place`.
    pub(super) fn address(&self, place: usize) -> u64 {
        self.0[place].as_ref().map_or(0, |(pages, skipped)| pages.address() + skipped)
    }

    /// On the CPU a page that has gone reads as zeros, and this is where it shows. Also guards the next launch.
    pub(super) fn check(&self, members: &Members) -> Result<()> {
        for (view, member) in self.0.iter().zip(&members.list) {
            match view {
                Some((pages, _)) if !pages.mapping().is_intact() => return Err(changed(&member.path)),
                Some((pages, _)) => pages.mapping().arm(),
                None => {}
            }
        }
        Ok(())
    }
}
