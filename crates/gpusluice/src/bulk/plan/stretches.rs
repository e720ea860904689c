//! The order in which a long remote read is asked for: many stretches of the file side by side, a step of each in turn. A
//! server can then send each stretch as one answer, through staging that holds only a step of it.

use std::ops::Range;

use super::thresholds::{MOST_STRETCH_STEPS, STEP_BYTES};
use crate::memory::Piece;

/// Gives the reordered `pieces`, and the stretches sorted by offset. At most `at_once` stretches are unfinished at a time. None
/// if the pieces are too few or have too many gaps.
pub(super) fn interleave(pieces: &[Piece], at_once: usize) -> Option<(Vec<Piece>, Vec<Range<u64>>)> {
    let mut cut: Vec<_> = pieces.iter().flat_map(|piece| piece.cut(STEP_BYTES)).collect();
    cut.sort_by_key(|piece| piece.file);
    let steps: Vec<_> = cut.chunk_by(|one, next| one.file / STEP_BYTES == next.file / STEP_BYTES).collect();
    // Rounds of equal length leave no stretch to be read alone at the end.
    let rounds = steps.len().div_ceil(at_once.max(1) * MOST_STRETCH_STEPS);
    let steps_each = steps.len().div_ceil((at_once * rounds).max(1));
    if at_once == 0 || steps_each < 2 {
        return None;
    }
    let mut stretches = Vec::<Range<u64>>::new();
    for own in steps.chunks(steps_each) {
        let first = stretches.len();
        for piece in own.iter().copied().flatten() {
            match stretches[first..].last_mut() {
                Some(last) if piece.file <= last.end => last.end = last.end.max(piece.end()),
                _ => stretches.push(piece.file..piece.end()),
            }
        }
    }
    let in_turn = |round: &[&[Piece]]| -> Vec<Piece> {
        (0..steps_each)
            .flat_map(|turn| round.iter().skip(turn).step_by(steps_each))
            .copied()
            .flatten()
            .copied()
            .collect()
    };
    let is_worth_it = 4 * stretches.len() <= 3 * steps.len();
    is_worth_it.then(|| (steps.chunks(at_once * steps_each).flat_map(in_turn).collect(), stretches))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(steps: Range<u64>) -> Piece {
        Piece {
            file: steps.start * STEP_BYTES,
            memory: steps.start * STEP_BYTES + 9,
            len: (steps.end - steps.start) * STEP_BYTES,
        }
    }

    #[test]
    fn stretches_take_turns_and_span_no_gap() {
        let (pieces, stretches) = interleave(&[piece(0..4), piece(4..5), piece(7..10)], 3).unwrap();
        assert_eq!(pieces, [0, 3, 8, 1, 4, 9, 2, 7].map(|step| piece(step..step + 1)));
        assert_eq!(stretches, [0..3, 3..5, 7..8, 8..10].map(|steps| piece(steps.clone()).file..piece(steps).end()));
        assert_eq!(interleave(&[piece(0..3)], 3), None);
        assert_eq!(interleave(&[0, 2, 4, 6].map(|step| piece(step..step + 1)), 2), None);
    }
}
