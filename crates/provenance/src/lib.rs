//! Receipts, and the facts about a machine that they carry. Moves no data.
