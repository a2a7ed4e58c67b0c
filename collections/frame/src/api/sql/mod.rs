//! SQL: one query that only reads, over the tables that it is given.

mod using;

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion_expr::LogicalPlan;
use datafusion_sql::planner::SqlToRel;
use datafusion_sql::sqlparser::ast::{self, Ident, Statement, VisitMut, VisitorMut};
use datafusion_sql::sqlparser::dialect::GenericDialect;
use datafusion_sql::sqlparser::parser::{Parser, ParserError};
use datafusion_sql::sqlparser::tokenizer::{Token, Tokenizer};
use tidemill_runtime::{Error, Result};

use super::select::{all_columns, project};
use crate::DataFrame;
use crate::fault::{Res, refuse};
use crate::plan::Context;

const QUERY_BYTES_MAX: usize = 256 << 10;
/// How deep brackets and subqueries may nest.
const DEPTH_MAX: usize = 48;
/// A chain such as `a + b + …` or `… UNION …` is as deep as it is long.
const OPERATORS_MAX: usize = 1000;
/// Each use of a `WITH` table is a copy, so a short query could be a vast plan.
const NODES_MAX: usize = 5000;

/// Gives each name without quotes the spelling of the column or the table that it means.
struct Respell {
    exact: HashSet<String>,
    /// `None` where several differ only in case.
    folded: HashMap<String, Option<String>>,
}

impl Respell {
    fn new(known: impl Iterator<Item = String>) -> Self {
        let (exact, mut folded) = (HashSet::from_iter(known), HashMap::new());
        for name in &exact {
            folded
                .entry(name.to_lowercase())
                .and_modify(|only| *only = None)
                .or_insert(Some(name.clone()));
        }
        Self { exact, folded }
    }

    /// Takes the first spelling of a name that the query itself gives as the one to keep to.
    fn learn(&mut self, name: &Ident) {
        self.folded.entry(name.value.to_lowercase()).or_insert(Some(name.value.clone()));
        self.exact.insert(name.value.clone());
    }

    fn respell(&self, name: &mut Ident) {
        if name.quote_style.is_none()
            && !self.exact.contains(&name.value)
            && let Some(Some(known)) = self.folded.get(&name.value.to_lowercase())
        {
            name.value.clone_from(known);
        }
    }

    fn respell_path(&self, path: &mut ast::ObjectName) {
        path.0.iter_mut().for_each(|part| {
            if let ast::ObjectNamePart::Identifier(name) = part {
                self.respell(name)
            }
        });
    }
}

struct Pass<'a> {
    names: &'a mut Respell,
    is_learning: bool,
    /// About how many nodes each `WITH` table stands for, and the whole query so far.
    sizes: (HashMap<String, usize>, usize),
    /// The count at the start of each query that is open, and the `WITH` table that it defines.
    open: Vec<(usize, Option<String>)>,
    defined: HashMap<*const ast::Query, String>,
}

impl VisitorMut for Pass<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        self.open.push((self.sizes.1, self.defined.remove(&std::ptr::from_ref(query))));
        for table in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.defined.insert(&raw const *table.query, table.alias.name.value.to_lowercase());
            [&table.alias.name]
                .into_iter()
                .chain(table.alias.columns.iter().map(|column| &column.name))
                .for_each(|name| self.names.learn(name));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<()> {
        if let Some((before, Some(name))) = self.open.pop() {
            let known = self.sizes.0.entry(name).or_default();
            *known = (*known).max(self.sizes.1 - before);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<()> {
        for item in &select.projection {
            if let ast::SelectItem::ExprWithAlias { alias, .. } = item {
                self.names.learn(alias);
            }
        }
        for join in select.from.iter_mut().flat_map(|from| &mut from.joins) {
            use ast::JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
            if let Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on)
            | FullOuter(on) = &mut join.join_operator
                && let ast::JoinConstraint::Using(names) = on
            {
                names
                    .iter_mut()
                    .filter(|_| !self.is_learning)
                    .for_each(|name| self.names.respell_path(name));
            }
        }
        self.sizes.1 += 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut ast::TableFactor) -> ControlFlow<()> {
        if let ast::TableFactor::Table { alias: Some(alias), .. }
        | ast::TableFactor::Derived { alias: Some(alias), .. } = table
        {
            [&alias.name]
                .into_iter()
                .chain(alias.columns.iter().map(|column| &column.name))
                .for_each(|name| self.names.learn(name));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, path: &mut ast::ObjectName) -> ControlFlow<()> {
        let name =
            path.0.last().and_then(|part| part.as_ident()).map(|name| name.value.to_lowercase());
        self.sizes.1 += name.and_then(|name| self.sizes.0.get(&name).copied()).unwrap_or(1);
        if !self.is_learning {
            self.names.respell_path(path);
        }
        if self.sizes.1 > NODES_MAX { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<()> {
        if let Some(exact) = exact_sum(expr) {
            *expr = ast::Expr::value(ast::Value::Number(exact, false));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<()> {
        match expr {
            _ if self.is_learning => {}
            ast::Expr::Identifier(name) => self.names.respell(name),
            ast::Expr::CompoundIdentifier(names) => {
                names.iter_mut().take(2).for_each(|name| self.names.respell(name))
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// The sum or the difference of two numbers with decimals, as they are written. As floats, `0.06 + 0.01`
/// would be less than `0.07`.
fn exact_sum(expr: &ast::Expr) -> Option<String> {
    let ast::Expr::BinaryOp { left, op, right } = expr else { return None };
    let digits = |side: &ast::Expr| {
        let ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(text, _), .. }) = side
        else {
            return None;
        };
        let (whole, decimals) = text.split_once('.').unwrap_or((text, ""));
        Some((format!("{whole}{decimals}").parse::<i64>().ok()?, decimals.len() as u32))
    };
    let (a, b) = (digits(left)?, digits(right)?);
    let scale = Some(a.1.max(b.1)).filter(|scale| (1..=18).contains(scale))?;
    let [a, b] = [a, b].map(|(digits, own)| i128::from(digits) * 10i128.pow(scale - own));
    match op {
        ast::BinaryOperator::Plus => Some(format!("{}e-{scale}", a + b)),
        ast::BinaryOperator::Minus => Some(format!("{}e-{scale}", a - b)),
        _ => None,
    }
}

fn parse(query: &str) -> Res<Statement> {
    use datafusion_sql::sqlparser::keywords::Keyword::{EXCEPT, INTERSECT, JOIN, NoKeyword, UNION};
    if query.len() > QUERY_BYTES_MAX {
        refuse!("a query can be {} KiB long", QUERY_BYTES_MAX >> 10);
    }
    let tokens =
        Tokenizer::new(&GenericDialect, query).tokenize_with_location().map_err(Error::invalid)?;
    // The operators since the last comma, at each level of brackets.
    let mut chains = vec![(0, 0)];
    for token in tokens.iter().map(|token| &token.token) {
        let level = chains.len() - 1;
        match token {
            Token::LParen | Token::LBracket => {
                chains[level].0 += 1;
                chains.push((0, 0));
            }
            Token::RParen | Token::RBracket if level > 0 => drop(chains.pop()),
            Token::Comma => chains[level].0 = 0,
            Token::Word(word) if matches!(word.keyword, UNION | EXCEPT | INTERSECT | JOIN) => {
                chains[level].1 += 1
            }
            Token::Word(word) if word.keyword != NoKeyword => chains[level].0 += 1,
            Token::Word(_)
            | Token::Whitespace(_)
            | Token::Number(..)
            | Token::SingleQuotedString(_)
            | Token::Period => {}
            _ => chains[level].0 += 1,
        }
        if chains.len() > DEPTH_MAX
            || chains.iter().map(|chain| chain.0 + 4 * chain.1).sum::<usize>() > OPERATORS_MAX
        {
            refuse!(
                "a query can nest {DEPTH_MAX} deep, and chain {OPERATORS_MAX} operators or {} joins and unions",
                OPERATORS_MAX / 4
            );
        }
    }
    let parsed = Parser::new(&GenericDialect)
        .with_recursion_limit(2 * DEPTH_MAX)
        .with_tokens_with_locations(tokens)
        .parse_statements();
    let mut statements = match parsed {
        Err(ParserError::RecursionLimitExceeded) => refuse!("a query can nest {DEPTH_MAX} deep"),
        parsed => parsed.map_err(Error::invalid)?,
    };
    match statements.pop() {
        Some(query @ Statement::Query(_)) if statements.is_empty() => Ok(query),
        _ => refuse!("SQL here only reads: give it one SELECT"),
    }
}

fn plan(mut query: Statement, tables: Context) -> Res<LogicalPlan> {
    let columns = tables
        .0
        .iter()
        .flat_map(|(_, plan)| plan.schema().fields().iter().map(|field| field.name().clone()));
    let mut names = Respell::new(columns.chain(tables.0.iter().map(|(name, _)| name.clone())));
    for is_learning in [true, false] {
        let (sizes, open, defined) = Default::default();
        if query
            .visit(&mut Pass { names: &mut names, is_learning, sizes, open, defined })
            .is_break()
        {
            refuse!(
                "a query can read {NODES_MAX} tables, counting each use of a WITH table in full"
            );
        }
    }
    let plan = SqlToRel::new_with_options(&tables, Context::sql_options())
        .sql_statement_to_plan(query.clone())?;
    let plan = using::merge_keys(plan, &query)?;
    plan.apply_with_subqueries(|node| match node {
        LogicalPlan::Ddl(_)
        | LogicalPlan::Dml(_)
        | LogicalPlan::Copy(_)
        | LogicalPlan::Statement(_) => {
            datafusion_common::plan_err!("SQL here only reads: give it one SELECT")
        }
        _ => Ok(datafusion_common::tree_node::TreeNodeRecursion::Continue),
    })?;
    // A frame's columns have different names, and are of no table.
    let (columns, mut names) = (all_columns(plan.schema()), Vec::<String>::new());
    for field in plan.schema().fields() {
        let plain = tables.0.iter().fold(field.name().clone(), |name, (table, _)| {
            name.replace(&format!("({table}."), "(")
        });
        let mut numbered = (2..).map(|count| format!("{plain}_{count}"));
        names.push(
            std::iter::once(plain.clone())
                .chain(&mut numbered)
                .find(|name| !names.contains(name))
                .expect("there is no last"),
        );
    }
    crate::plan::analyze(plan.clone())?;
    project(plan, columns, names)
}

/// The frame that a query in DataFusion's SQL gives. It can only read, and sees only these tables.
///
/// A name without quotes matches whatever its case, unless that leaves a choice.
///
/// ```
/// # use tidemill_runtime::Lazy;
/// let numbers = tidemill_frame::sql("select * from (values (1), (2), (3)) t(n)", [])?;
/// let total = tidemill_frame::sql("select sum(n) total from numbers", [("numbers", &numbers)])?;
/// assert_eq!(total.compute()?.values::<i64>("total")?, [6]);
/// # Ok::<(), tidemill_runtime::Error>(())
/// ```
///
/// # Errors
/// If it is not one `SELECT`, has a wrong name or type, or is over 256 KiB long or nested more than 48 deep.
pub fn sql<'a>(
    query: &str,
    tables: impl IntoIterator<Item = (&'a str, &'a DataFrame)>,
) -> Result<DataFrame> {
    let (query, tables) = (
        crate::plan::with_stack(|| parse(query))?,
        Vec::from_iter(tables.into_iter().map(|(name, frame)| (name.to_owned(), frame.clone()))),
    );
    if let Some((_, (twice, _))) = tables
        .iter()
        .enumerate()
        .find(|(at, table)| tables[..*at].iter().any(|other| other.0 == table.0))
    {
        return Err(Error::invalid(format_args!("two tables are named `{twice}`")));
    }
    DataFrame::new("sql", tables.clone().iter().map(|(_, frame)| frame), move || {
        plan(
            query.clone(),
            Context(
                tables
                    .iter()
                    .map(|(name, frame)| Ok((name.clone(), frame.plan()?)))
                    .collect::<Res<_>>()?,
            ),
        )
    })
}

impl DataFrame {
    /// Like [`sql`], with this frame as the table `self`.
    ///
    /// # Errors
    /// As for that.
    pub fn sql(&self, query: &str) -> Result<Self> {
        sql(query, [("self", self)])
    }
}
