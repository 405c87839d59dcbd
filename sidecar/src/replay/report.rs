//! Runs a trace at each size and with each policy.

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde::Serialize;

use super::optimum;
use super::simulator::Simulator;
use super::trace::Trace;
use crate::config::Eviction;

/// The smallest chunk's pages when sizes differ, which is how finely they are told apart.
const RESOLUTION: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Size {
    Chunks(u64),
    Bytes(u64),
}

#[derive(Clone, Copy)]
pub(crate) struct Behaviour {
    pub uses_hints: bool,
    /// Whether the pool may decline a put, or every request passes through it.
    pub may_decline: bool,
}

#[derive(Serialize)]
pub(crate) struct Report {
    pub requests: u64,
    pub total_chunks: u64,
    pub distinct_chunks: u64,
    /// By rising size. The last is unbounded.
    pub sizes: Vec<Row>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    /// Of the average size. `None` is unbounded.
    pub chunks: Option<u64>,
    /// `None` also if chunks have no known size.
    pub size_bytes: Option<u64>,
    pub hit_rate: HitRates,
}

#[derive(Serialize)]
pub(crate) struct HitRates {
    pub learned: f64,
    pub lru: f64,
    pub optimal: f64,
}

/// A trace's chunks, in the simulator's pages.
struct Scale {
    /// For each request.
    pages_each: Vec<u64>,
    all_pages: u64,
    page_bytes: Option<f64>,
}

impl Scale {
    /// A request that gives no size has that of the one before it, or else of the first that gives one.
    fn of(trace: &Trace, chunk_bytes: Option<u64>) -> Result<Self> {
        let given = || trace.requests.iter().map(|request| chunk_bytes.or(request.chunk_bytes));
        let mut last = given().flatten().next().unwrap_or(1);
        let sizes: Vec<u64> = given()
            .map(|size| {
                last = size.unwrap_or(last);
                last
            })
            .collect();
        let smallest = sizes.iter().copied().min().unwrap_or(1);
        let resolution = if sizes.iter().all(|&size| size == smallest) { 1 } else { RESOLUTION };
        let page_bytes = smallest as f64 / resolution as f64;
        let pages_each: Vec<u64> =
            sizes.iter().map(|&size| (size as f64 / page_bytes).round() as u64).collect();

        let (mut all_pages, mut seen) = (0u64, 0);
        for (request, &pages) in trace.requests.iter().zip(&pages_each) {
            let new = request.chunks.iter().filter(|&&number| number >= seen).count() as u64;
            all_pages = all_pages.saturating_add(new.saturating_mul(pages));
            seen = request.chunks.iter().map(|number| number + 1).fold(seen, u32::max);
        }
        ensure!(
            all_pages <= Simulator::MAX_PAGES / 8,
            "its chunks are too many, or differ too much in size: set --chunk-size"
        );
        Ok(Self { pages_each, all_pages, page_bytes: given().flatten().next().map(|_| page_bytes) })
    }
}

/// With no sizes, it doubles from a small pool to half of the trace's chunks.
pub(crate) fn replay(
    trace: &Trace,
    sizes: &[Size],
    chunk_bytes: Option<u64>,
    Behaviour { uses_hints, may_decline }: Behaviour,
    progress: &ProgressBar,
) -> Result<Report> {
    let (scale, distinct_chunks) = (Scale::of(trace, chunk_bytes)?, trace.distinct_chunks());
    let chunk_pages = scale.all_pages as f64 / distinct_chunks as f64;
    let in_pages = |size: &Size| {
        match *size {
        Size::Chunks(chunks) => Ok((chunks as f64 * chunk_pages).round() as u64),
        Size::Bytes(bytes) => scale.page_bytes.map(|page| (bytes as f64 / page) as u64).context(
            "this trace does not say how large its chunks are: set --chunk-size, or give --sizes as numbers of chunks",
        ),
    }
    };
    let halves =
        (1..=7).map(|halvings| distinct_chunks >> halvings).filter(|&chunks| chunks > 0).map(Size::Chunks);
    let sizes = if sizes.is_empty() { halves.collect() } else { sizes.to_vec() };
    let mut sizes = sizes.iter().map(in_pages).collect::<Result<Vec<_>>>()?;
    ensure!(!sizes.contains(&0), "one of --sizes is too small for a chunk");
    sizes.sort_unstable();
    sizes.dedup();

    let total_chunks = trace.total_chunks();
    progress.set_length(2 * (sizes.len() as u64 + 1) * trace.requests.len() as u64);
    let run = |pages: Option<u64>, eviction| {
        // A pool that holds everything is as good as any larger one.
        let mut simulator = Simulator::new(pages.unwrap_or(u64::MAX).min(scale.all_pages), eviction);
        let requests = trace.requests.iter().zip(&scale.pages_each).inspect(|_| progress.inc(1));
        let mut hits = 0;
        for (request, &pages) in requests {
            hits += simulator.request(&request.keys(), pages, may_decline);
            if let Some(hint) = request.hint().filter(|_| uses_hints) {
                simulator.hint(&hint);
            }
        }
        hits as f64 / total_chunks as f64
    };
    let row = |pages: Option<u64>| Row {
        chunks: pages.map(|pages| (pages as f64 / chunk_pages).round() as u64),
        size_bytes: pages.zip(scale.page_bytes).map(|(pages, page)| (pages as f64 * page) as u64),
        hit_rate: HitRates {
            learned: run(pages, Eviction::Learned),
            lru: run(pages, Eviction::Lru),
            optimal: optimum::hits(trace, &scale.pages_each, pages.unwrap_or(u64::MAX)) as f64
                / total_chunks as f64,
        },
    };
    let sizes = sizes.into_iter().map(Some).chain([None]).map(row).collect();
    Ok(Report { requests: trace.requests.len() as u64, total_chunks, distinct_chunks, sizes })
}
