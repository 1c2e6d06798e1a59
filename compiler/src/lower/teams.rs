//! The two teams of ping-pong. They run the same code, and a variable says whose turn it is.

use super::Lowerer;
use crate::error::Result;
use crate::ir::{Binary, Compare, Value};
use crate::layout::WARPGROUP_WARPS;
use crate::schedule::{Body, RoleId};
use crate::thread::{Block, Op, Section, Statement, Team, Variable};

impl Lowerer<'_> {
    /// The first team starts.
    fn turn(&mut self) -> Variable {
        let turn = self.turn.unwrap_or_else(|| {
            let (turn, warp) = (self.b.variable(), self.warp());
            let is_first = self.b.compare_with(Compare::Lt, warp, WARPGROUP_WARPS);
            self.b.set(turn, is_first);
            turn
        });
        *self.turn.insert(turn)
    }

    pub(super) fn next_turn(&mut self) {
        let turn = self.turn();
        let now = self.b.get(turn);
        let next = self.b.with(Binary::Xor, now, 1);
        self.b.set(turn, next);
    }

    pub(super) fn by_turn(&mut self, [own, other]: &[Body; 2]) -> Result<()> {
        let turn = self.turn();
        let is_own = self.b.get(turn);
        let own = self.scope(|this| this.body(own))?;
        if let Some(origin) = early_touch(&own) {
            let message = "ping-pong has no scratch space before a tile's last product, and this needs some";
            return Err(self.kernel.error(Value(origin), message));
        }
        // The other team only follows the loops, as a loader does.
        let role = self.role.replace(RoleId(1));
        let other = self.scope(|this| this.body(other))?;
        self.role = role;
        self.b.push(Statement::If(is_own, [own, other]));
        Ok(())
    }
}

/// The origin of an access to memory that the other team may still be using.
fn early_touch(block: &Block) -> Option<u32> {
    let takes_rest = |statement: &Statement| statement.count(|op| *op == Op::Team(Team::Take(Section::Rest))) > 0;
    let end = block.iter().position(takes_rest).map_or(block.len(), |at| at + 1);
    block[..end].iter().find_map(|statement| match statement {
        Statement::Touch(_, origin) => Some(*origin),
        Statement::If(_, sides) => sides.iter().find_map(early_touch),
        Statement::For { body, .. } => early_touch(body),
        Statement::Do(_) => None,
    })
}
