//! An expression as plain data. Functions go by their names, and columns by their places.

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::{
    AggregateFunction, AggregateFunctionParams, HigherOrderFunction, InList, Lambda,
    LambdaVariable, NullTreatment, ScalarFunction, WindowFunction, WindowFunctionParams,
};
use datafusion_expr::{
    Between, BinaryExpr, Case, Cast, Expr, Like, Operator, SortExpr, TryCast, WindowFrame,
    WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, ident,
};
use serde::{Deserialize, Serialize};

use super::Via;
use crate::fault::{Res, refuse};
use crate::plan;

/// What an expression does, and its operands.
#[derive(Serialize, Deserialize)]
pub struct Node(Kind, Vec<Node>);

#[derive(Serialize, Deserialize)]
enum Kind {
    Column(usize),
    Literal(Via<ScalarValue>),
    /// An operand that is left out.
    Absent,
    /// Several operands in the place of one.
    List,
    Key {
        rises: bool,
        nulls_first: bool,
    },
    /// By its place among [`TESTS`] or [`OPERATORS`].
    Test(usize),
    Binary(usize),
    Like {
        is_similar: bool,
        negated: bool,
        escape: Option<char>,
        ignores_case: bool,
    },
    Between {
        negated: bool,
    },
    In {
        negated: bool,
    },
    Case,
    Cast {
        to: FieldRef,
        tries: bool,
    },
    Scalar(String),
    HigherOrder(String),
    Lambda(Vec<String>),
    Variable(String, Option<FieldRef>),
    Aggregate(Call),
    Window(Call, bool, usize, [Bound; 2]),
}

#[derive(Serialize, Deserialize)]
struct Call {
    name: String,
    distinct: bool,
    ignores_nulls: Option<bool>,
}

#[derive(Serialize, Deserialize)]
enum Bound {
    Preceding(Via<ScalarValue>),
    CurrentRow,
    Following(Via<ScalarValue>),
}

const TESTS: [fn(Box<Expr>) -> Expr; 10] = {
    use Expr::*;
    [
        Not,
        Negative,
        IsNull,
        IsNotNull,
        IsTrue,
        IsNotTrue,
        IsFalse,
        IsNotFalse,
        IsUnknown,
        IsNotUnknown,
    ]
};

/// Those that can be compiled.
const OPERATORS: [Operator; 32] = {
    use Operator::*;
    [
        Eq,
        NotEq,
        Lt,
        LtEq,
        Gt,
        GtEq,
        Plus,
        Minus,
        Multiply,
        Divide,
        Modulo,
        And,
        Or,
        IsDistinctFrom,
        IsNotDistinctFrom,
        RegexMatch,
        RegexIMatch,
        RegexNotMatch,
        RegexNotIMatch,
        LikeMatch,
        ILikeMatch,
        NotLikeMatch,
        NotILikeMatch,
        BitwiseAnd,
        BitwiseOr,
        BitwiseXor,
        BitwiseShiftRight,
        BitwiseShiftLeft,
        StringConcat,
        AtArrow,
        ArrowAt,
        IntegerDivide,
    ]
};

const UNITS: [WindowFrameUnits; 3] =
    [WindowFrameUnits::Rows, WindowFrameUnits::Range, WindowFrameUnits::Groups];

pub fn name(column: usize) -> String {
    format!("__{column}")
}

impl Call {
    fn new(name: &str, distinct: bool, nulls: Option<NullTreatment>) -> Self {
        let ignores_nulls = nulls.map(|nulls| nulls == NullTreatment::IgnoreNulls);
        Self { name: name.into(), distinct, ignores_nulls }
    }

    fn nulls(&self) -> Option<NullTreatment> {
        let way = |ignores| {
            if ignores { NullTreatment::IgnoreNulls } else { NullTreatment::RespectNulls }
        };
        self.ignores_nulls.map(way)
    }
}

impl Node {
    pub fn of(expr: &Expr, schema: &DFSchema) -> Res<Self> {
        let one = |expr: &Expr| Self::of(expr, schema);
        let all = |exprs: &[Expr]| exprs.iter().map(one).collect::<Res<Vec<_>>>();
        let list = |exprs: &[Expr]| Res::Ok(Self(Kind::List, all(exprs)?));
        let some = |expr: &Option<Box<Expr>>| {
            expr.as_deref().map_or(Ok(Self(Kind::Absent, Vec::new())), one)
        };
        let keys = |keys: &[SortExpr]| {
            let key = |key: &SortExpr| {
                Ok(Self(
                    Kind::Key { rises: key.asc, nulls_first: key.nulls_first },
                    vec![one(&key.expr)?],
                ))
            };
            Res::Ok(Self(Kind::List, keys.iter().map(key).collect::<Res<_>>()?))
        };
        let (kind, operands) = match expr {
            Expr::Alias(alias) => return one(&alias.expr),
            Expr::Column(column) => (Kind::Column(schema.index_of_column(column)?), Vec::new()),
            Expr::Literal(value, _) => (Kind::Literal(Via(value.clone())), Vec::new()),
            Expr::Not(own)
            | Expr::Negative(own)
            | Expr::IsNull(own)
            | Expr::IsNotNull(own)
            | Expr::IsTrue(own)
            | Expr::IsNotTrue(own)
            | Expr::IsFalse(own)
            | Expr::IsNotFalse(own)
            | Expr::IsUnknown(own)
            | Expr::IsNotUnknown(own) => {
                let is_it = |make: &fn(_) -> Expr| {
                    std::mem::discriminant(&make(Box::default())) == std::mem::discriminant(expr)
                };
                (Kind::Test(TESTS.iter().position(is_it).expect("it is listed")), vec![one(own)?])
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right })
                if let Some(at) = OPERATORS.iter().position(|known| known == op) =>
            {
                (Kind::Binary(at), vec![one(left)?, one(right)?])
            }
            Expr::Like(like) | Expr::SimilarTo(like) => {
                let kind = Kind::Like {
                    is_similar: matches!(expr, Expr::SimilarTo(_)),
                    negated: like.negated,
                    escape: like.escape_char,
                    ignores_case: like.case_insensitive,
                };
                (kind, vec![one(&like.expr)?, one(&like.pattern)?])
            }
            Expr::Between(Between { expr, negated, low, high }) => {
                (Kind::Between { negated: *negated }, vec![one(expr)?, one(low)?, one(high)?])
            }
            Expr::InList(own) => {
                (Kind::In { negated: own.negated }, vec![one(&own.expr)?, list(&own.list)?])
            }
            Expr::Case(case) => {
                let pairs =
                    case.when_then_expr.iter().flat_map(|(when, then)| [one(when), one(then)]);
                let pairs = Self(Kind::List, pairs.collect::<Res<_>>()?);
                (Kind::Case, vec![some(&case.expr)?, pairs, some(&case.else_expr)?])
            }
            Expr::Cast(Cast { expr: own, field }) | Expr::TryCast(TryCast { expr: own, field }) => {
                let to = Arc::new((**field).clone().with_name(""));
                (Kind::Cast { to, tries: matches!(expr, Expr::TryCast(_)) }, vec![one(own)?])
            }
            Expr::ScalarFunction(call) if plan::scalar(call.name())? != call.func => {
                crate::fault::refuse!("this `{}` is not the function of that name", call.name())
            }
            Expr::ScalarFunction(call) => (Kind::Scalar(call.name().into()), all(&call.args)?),
            Expr::HigherOrderFunction(call) => {
                (Kind::HigherOrder(call.name().into()), all(&call.args)?)
            }
            Expr::Lambda(lambda) => (Kind::Lambda(lambda.params.clone()), vec![one(&lambda.body)?]),
            Expr::LambdaVariable(own) => {
                (Kind::Variable(own.name.clone(), own.field.clone()), Vec::new())
            }
            Expr::AggregateFunction(AggregateFunction { func, params }) => {
                let call = Call::new(func.name(), params.distinct, params.null_treatment);
                let operands =
                    vec![list(&params.args)?, some(&params.filter)?, keys(&params.order_by)?];
                (Kind::Aggregate(call), operands)
            }
            Expr::WindowFunction(own) => {
                let (params, frame) = (&own.params, &own.params.window_frame);
                let bounds =
                    [&frame.start_bound, &frame.end_bound].map(|bound| match bound.clone() {
                        WindowFrameBound::Preceding(by) => Bound::Preceding(Via(by)),
                        WindowFrameBound::CurrentRow => Bound::CurrentRow,
                        WindowFrameBound::Following(by) => Bound::Following(Via(by)),
                    });
                let call = Call::new(own.fun.name(), params.distinct, params.null_treatment);
                let is_aggregate = matches!(own.fun, WindowFunctionDefinition::AggregateUDF(_));
                let units =
                    UNITS.iter().position(|units| *units == frame.units).expect("it is listed");
                let operands = vec![
                    list(&params.args)?,
                    some(&params.filter)?,
                    keys(&params.order_by)?,
                    list(&params.partition_by)?,
                ];
                (Kind::Window(call, is_aggregate, units, bounds), operands)
            }
            other => refuse!("{other} cannot leave this process"),
        };
        Ok(Self(kind, operands))
    }

    fn boxed(self) -> Res<Box<Expr>> {
        self.into_expr().map(Box::new)
    }

    fn some(self) -> Res<Option<Box<Expr>>> {
        (!matches!(self.0, Kind::Absent)).then(|| self.boxed()).transpose()
    }

    fn list(self) -> Res<Vec<Expr>> {
        self.1.into_iter().map(Self::into_expr).collect()
    }

    fn keys(self) -> Res<Vec<SortExpr>> {
        let key = |Self(kind, mut operands)| {
            let Kind::Key { rises, nulls_first } = kind else { unreachable!("keys were listed") };
            Ok(Self::into_expr(operands.remove(0))?.sort(rises, nulls_first))
        };
        self.1.into_iter().map(key).collect()
    }

    pub fn into_expr(self) -> Res<Expr> {
        let (kind, mut rest) = (self.0, self.1.into_iter());
        let all = |rest: std::vec::IntoIter<Self>| rest.map(Self::into_expr).collect::<Res<_>>();
        let mut next = || rest.next().expect("it has its operands");
        Ok(match kind {
            Kind::Column(at) => ident(name(at)),
            Kind::Literal(Via(value)) => Expr::Literal(value, None),
            Kind::Test(at) => TESTS[at](next().boxed()?),
            Kind::Binary(at) => {
                Expr::BinaryExpr(BinaryExpr::new(next().boxed()?, OPERATORS[at], next().boxed()?))
            }
            Kind::Like { is_similar, negated, escape, ignores_case } => {
                let like =
                    Like::new(negated, next().boxed()?, next().boxed()?, escape, ignores_case);
                if is_similar { Expr::SimilarTo(like) } else { Expr::Like(like) }
            }
            Kind::Between { negated } => Expr::Between(Between::new(
                next().boxed()?,
                negated,
                next().boxed()?,
                next().boxed()?,
            )),
            Kind::In { negated } => {
                Expr::InList(InList::new(next().boxed()?, next().list()?, negated))
            }
            Kind::Case => {
                let (of, mut pairs) = (next().some()?, next().list()?.into_iter().map(Box::new));
                let pairs = std::iter::from_fn(|| pairs.next().zip(pairs.next())).collect();
                Expr::Case(Case::new(of, pairs, next().some()?))
            }
            Kind::Cast { to, tries: false } => {
                Expr::Cast(Cast { expr: next().boxed()?, field: to })
            }
            Kind::Cast { to, tries: true } => {
                Expr::TryCast(TryCast { expr: next().boxed()?, field: to })
            }
            Kind::Scalar(name) => {
                Expr::ScalarFunction(ScalarFunction::new_udf(plan::scalar(&name)?, all(rest)?))
            }
            Kind::HigherOrder(name) => Expr::HigherOrderFunction(HigherOrderFunction {
                func: plan::higher_order(&name)?,
                args: all(rest)?,
            }),
            Kind::Lambda(params) => Expr::Lambda(Lambda { params, body: next().boxed()? }),
            Kind::Variable(name, field) => {
                Expr::LambdaVariable(LambdaVariable { name, field, spans: Default::default() })
            }
            Kind::Aggregate(call) => {
                let (args, filter, order_by) = (next().list()?, next().some()?, next().keys()?);
                let (distinct, null_treatment) = (call.distinct, call.nulls());
                let params =
                    AggregateFunctionParams { args, distinct, filter, order_by, null_treatment };
                Expr::AggregateFunction(AggregateFunction {
                    func: plan::aggregate(&call.name)?,
                    params,
                })
            }
            Kind::Window(call, is_aggregate, units, bounds) => {
                let [start, end] = bounds.map(|bound| match bound {
                    Bound::Preceding(Via(by)) => WindowFrameBound::Preceding(by),
                    Bound::CurrentRow => WindowFrameBound::CurrentRow,
                    Bound::Following(Via(by)) => WindowFrameBound::Following(by),
                });
                let fun = match is_aggregate {
                    true => WindowFunctionDefinition::AggregateUDF(plan::aggregate(&call.name)?),
                    false => WindowFunctionDefinition::WindowUDF(plan::window(&call.name)?),
                };
                let params = WindowFunctionParams {
                    args: next().list()?,
                    filter: next().some()?,
                    order_by: next().keys()?,
                    partition_by: next().list()?,
                    window_frame: WindowFrame::new_bounds(UNITS[units], start, end),
                    null_treatment: call.nulls(),
                    distinct: call.distinct,
                };
                WindowFunction { fun, params }.into()
            }
            Kind::Absent | Kind::List | Kind::Key { .. } => unreachable!("it is part of another"),
        })
    }
}
