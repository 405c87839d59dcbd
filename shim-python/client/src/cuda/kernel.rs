//! Loads the gather kernel, and launches it on a table of rows.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use super::context::{Context, Owned};
use super::driver::{Driver, Handle};
use crate::copy::{Direction, Plan, Row};
use crate::error::Result;
use crate::strided::Pattern;

/// The driver compiles it for whichever chip there is.
const PTX: &str = concat!(include_str!("gather.ptx"), "\0");
/// Few, so that the engine keeps most multiprocessors. They have 512 KiB in flight, which is several times what
/// PCIe 5 carries in one round trip.
pub(super) const BLOCKS: u32 = 16;
const THREADS: u32 = 512;
/// Longer rows are cut, so that the blocks of threads finish together.
const ROW_BYTES: usize = 128 << 10;
/// One launch takes this many: a rank's share of 32,000 tokens of a 70B model has 20,000 rows and 160,000 ids.
const ROWS: usize = 48 << 10;
const IDS: usize = 384 << 10;
const PATTERNS: usize = 64;
const TABLE_BYTES: usize = ROWS * size_of::<Row>() + IDS * size_of::<i64>() + PATTERNS * size_of::<Pattern>();

pub(super) struct Kernel {
    plain: Handle,
    strided: Handle,
    _module: Owned,
    /// The rows, their ids and their patterns, on their way to the device, and on it.
    outgoing: Owned,
    table: Owned,
}

/// The work of one launch. Its rows index its own ids and patterns.
#[derive(Default)]
pub(super) struct Launch {
    rows: Vec<Row>,
    ids: Vec<i64>,
    patterns: Vec<Pattern>,
}

impl Launch {
    /// As few as will hold the rows.
    pub(super) fn all_for(plan: &Plan, rows: &[Row]) -> Vec<Self> {
        let mut launches = Vec::new();
        let mut launch = Self::default();
        for mut rest in rows.iter().copied() {
            while rest.length > 0 {
                let mut row = rest.split_off(ROW_BYTES);
                let ids = row.ids(plan);
                let is_full = launch.rows.len() == ROWS || launch.patterns.len() == PATTERNS;
                if is_full || launch.ids.len() + ids.len() > IDS {
                    launches.push(std::mem::take(&mut launch));
                }
                if let Some(pattern) = plan.pattern_of(&row) {
                    row =
                        Row { pattern: pattern.number_in(&mut launch.patterns), ..row.without_gaps(pattern) };
                }
                launch.rows.push(Row { first_id: launch.ids.len(), ..row });
                launch.ids.extend(ids);
            }
        }
        launches.push(launch);
        launches
    }
}

impl Kernel {
    pub(super) fn load(context: &Arc<Context>) -> Result<Self> {
        let (mut plain, mut strided) = (0, 0);
        // SAFETY: the text ends with a zero, and the functions last as long as their module.
        let module = unsafe {
            let module = Owned::new(
                context,
                |driver, out| driver.load_module(out, PTX.as_ptr()),
                Driver::unload_module,
            )?;
            for (function, name) in [(&mut plain, c"move_rows"), (&mut strided, c"move_strided_rows")] {
                context.enter(|driver| driver.function(function, module.handle, name.as_ptr()))?;
            }
            module
        };
        let outgoing = Owned::host_memory(context, TABLE_BYTES)?;
        let table = Owned::device_memory(context, TABLE_BYTES)?;
        Ok(Self { plain, strided, _module: module, outgoing, table })
    }

    /// # Safety
    /// The last launch must have ended. The rows' memory must be pinned or on this device until this one has.
    pub(super) unsafe fn launch(
        &self,
        driver: &Driver,
        stream: Handle,
        launch: &Launch,
        direction: Direction,
    ) -> Result<()> {
        let Launch { rows, ids, patterns } = launch;
        let ids_at = size_of_val(&rows[..]);
        let patterns_at = ids_at + size_of_val(&ids[..]);
        let bytes = patterns_at + size_of_val(&patterns[..]);
        assert!(bytes <= TABLE_BYTES);
        let table = self.table.handle;
        let to_pool = usize::from(direction == Direction::ToPool);
        let mut arguments = [table, table + ids_at, rows.len(), to_pool, table + patterns_at];
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast::<c_void>());
        // SAFETY: the table has room, and nothing else uses it now. The arguments are those of `move_rows`.
        unsafe {
            let outgoing = self.outgoing.handle;
            std::ptr::copy_nonoverlapping(rows.as_ptr(), outgoing as *mut Row, rows.len());
            std::ptr::copy_nonoverlapping(ids.as_ptr(), (outgoing + ids_at) as *mut i64, ids.len());
            std::ptr::copy_nonoverlapping(
                patterns.as_ptr(),
                (outgoing + patterns_at) as *mut _,
                patterns.len(),
            );
            driver.copy(table, outgoing, bytes, stream)?;
            let no_extra = std::ptr::null_mut();
            driver.launch(
                if patterns.is_empty() { self.plain } else { self.strided },
                BLOCKS,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                pointers.as_mut_ptr(),
                no_extra,
            )
        }
    }
}
