//! Object storage, web servers and the Hugging Face hub, as sources. No CUDA.
//!
//! A call goes down this list: `service`; `channel` and `upload`; `object`; `bucket` and `web`; `aws`; `connection`;
//! then `limiter`, `options`, `runtime` and `failure`.

mod aws;
mod bucket;
mod channel;
mod connection;
mod failure;
mod limiter;
mod object;
mod options;
mod runtime;
mod service;
mod stretches;
mod upload;
mod web;

pub use service::Remote;
