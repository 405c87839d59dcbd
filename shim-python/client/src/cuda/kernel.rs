//! Loads the gather kernel, and launches it on a table of rows.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use super::context::{Context, Owned};
use super::driver::{Driver, Handle};
use crate::copy::{Direction, Plan, Row};
use crate::error::Result;

/// The driver compiles it for whichever chip there is.
const PTX: &str = concat!(include_str!("gather.ptx"), "\0");
/// Few, so that the engine keeps most multiprocessors. They have 512 KiB in flight, which is several times what
/// PCIe 5 carries in one round trip.
const BLOCKS: u32 = 16;
const THREADS: u32 = 512;
/// Longer rows are cut, so that the blocks of threads finish together.
const ROW_BYTES: usize = 128 << 10;
/// One launch takes this many: a rank's share of 32,000 tokens of a 70B model has 20,000 rows and 160,000 ids.
const ROWS: usize = 48 << 10;
const IDS: usize = 384 << 10;
const TABLE_BYTES: usize = ROWS * size_of::<Row>() + IDS * size_of::<i64>();

pub(super) struct Kernel {
    function: Handle,
    _module: Owned,
    /// The rows and then their ids, on their way to the device, and on it.
    outgoing: Owned,
    table: Owned,
}

/// The work of one launch. Its rows index its own ids.
#[derive(Default)]
pub(super) struct Launch {
    rows: Vec<Row>,
    ids: Vec<i64>,
}

impl Launch {
    /// As few as will hold the rows.
    pub(super) fn all_for(plan: &Plan, rows: &[Row]) -> Vec<Self> {
        let mut launches = Vec::new();
        let mut launch = Self::default();
        for mut rest in rows.iter().copied() {
            while rest.length > 0 {
                let row = rest.split_off(ROW_BYTES);
                let ids = row.ids(plan);
                if launch.rows.len() == ROWS || launch.ids.len() + ids.len() > IDS {
                    launches.push(std::mem::take(&mut launch));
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
        let mut function = 0;
        // SAFETY: the text ends with a zero, and the function lasts as long as its module.
        let module = unsafe {
            let module = Owned::new(
                context,
                |driver, out| driver.load_module(out, PTX.as_ptr()),
                Driver::unload_module,
            )?;
            context.enter(|driver| driver.function(&mut function, module.handle, c"move_rows".as_ptr()))?;
            module
        };
        let outgoing = Owned::host_memory(context, TABLE_BYTES)?;
        let table = Owned::device_memory(context, TABLE_BYTES)?;
        Ok(Self { function, _module: module, outgoing, table })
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
        let Launch { rows, ids } = launch;
        let rows_bytes = size_of_val(&rows[..]);
        let bytes = rows_bytes + size_of_val(&ids[..]);
        assert!(bytes <= TABLE_BYTES);
        let table = self.table.handle;
        let mut arguments =
            [table, table + rows_bytes, rows.len(), usize::from(direction == Direction::ToPool)];
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast::<c_void>());
        // SAFETY: the table has room, and nothing else uses it now. The arguments are those of `move_rows`.
        unsafe {
            let outgoing = self.outgoing.handle;
            std::ptr::copy_nonoverlapping(rows.as_ptr(), outgoing as *mut Row, rows.len());
            std::ptr::copy_nonoverlapping(ids.as_ptr(), (outgoing + rows_bytes) as *mut i64, ids.len());
            driver.copy(table, outgoing, bytes, stream)?;
            let no_extra = std::ptr::null_mut();
            driver.launch(
                self.function,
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
