//! The functions that a query can call, and the settings that it is planned with.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::datatypes::DataType;
use datafusion_common::config::ConfigOptions;
use datafusion_common::{TableReference, plan_err};
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::planner::{ContextProvider, ExprPlanner};
use datafusion_expr::registry::{FunctionRegistry, MemoryFunctionRegistry};
use datafusion_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, SortExpr, TableSource, Union,
    WindowFrame, WindowFunctionDefinition, WindowUDF,
};
use datafusion_optimizer::{Analyzer, Optimizer, OptimizerConfig, OptimizerContext};

use crate::fault::{Res, refuse};

struct Functions {
    scalar: HashMap<String, Arc<ScalarUDF>>,
    higher_order: HashMap<String, Arc<HigherOrderUDF>>,
    aggregate: HashMap<String, Arc<AggregateUDF>>,
    window: HashMap<String, Arc<WindowUDF>>,
    planners: Vec<Arc<dyn ExprPlanner>>,
    options: Arc<ConfigOptions>,
    /// What the optimiser's own rewrites call.
    registry: MemoryFunctionRegistry,
}

static FUNCTIONS: LazyLock<Functions> = LazyLock::new(|| {
    macro_rules! by_name {
        ($all:expr) => {{
            let mut named = HashMap::new();
            for function in $all {
                let names = function.aliases().iter().cloned().chain([function.name().to_owned()]);
                named.extend(names.map(|name| (name, Arc::clone(&function))));
            }
            named
        }};
    }
    let mut options = ConfigOptions::new();
    options.sql_parser.enable_ident_normalization = false;
    options.execution.enable_recursive_ctes = false;
    let nested = datafusion_functions_nested::all_default_nested_functions();
    let mut registry = MemoryFunctionRegistry::new();
    datafusion_functions_aggregate::register_all(&mut registry).expect("their names differ");
    let aggregates = datafusion_functions_aggregate::all_default_aggregate_functions();
    Functions {
        registry,
        scalar: by_name!(
            datafusion_functions::all_default_functions()
                .into_iter()
                .chain(nested)
                .chain([super::sample::function()])
        ),
        higher_order: by_name!(datafusion_functions_nested::all_default_higher_order_functions()),
        aggregate: by_name!(aggregates.into_iter().chain([super::blank::sum()])),
        window: by_name!(datafusion_functions_window::all_default_window_functions()),
        planners: vec![
            Arc::new(datafusion_functions::core::planner::CoreFunctionPlanner::default()),
            Arc::new(datafusion_functions_nested::planner::NestedFunctionPlanner),
            Arc::new(datafusion_functions_nested::planner::FieldAccessPlanner),
            Arc::new(datafusion_functions::datetime::planner::DatetimeFunctionPlanner),
            Arc::new(datafusion_functions::unicode::planner::UnicodeFunctionPlanner),
            Arc::new(datafusion_functions_aggregate::planner::AggregateFunctionPlanner),
            Arc::new(datafusion_functions_window::planner::WindowFunctionPlanner),
        ],
        options: Arc::new(options),
    }
});

/// Calls the scalar or aggregate function of this name.
pub fn call(name: &str, arguments: Vec<Expr>) -> Res<Expr> {
    match (FUNCTIONS.scalar.get(name), FUNCTIONS.aggregate.get(name)) {
        (Some(function), _) => Ok(function.call(arguments)),
        (_, Some(function)) => Ok(function.call(arguments)),
        _ => refuse!("there is no function `{name}`"),
    }
}

fn named<F>(all: &HashMap<String, Arc<F>>, name: &str) -> Res<Arc<F>> {
    all.get(name).cloned().map_or_else(|| refuse!("there is no function `{name}`"), Ok)
}

pub fn scalar(name: &str) -> Res<Arc<ScalarUDF>> {
    named(&FUNCTIONS.scalar, name)
}

pub fn higher_order(name: &str) -> Res<Arc<HigherOrderUDF>> {
    named(&FUNCTIONS.higher_order, name)
}

pub fn window(name: &str) -> Res<Arc<WindowUDF>> {
    named(&FUNCTIONS.window, name)
}

/// The one that a plan has once it is optimised.
pub fn aggregate(name: &str) -> Res<Arc<AggregateUDF>> {
    Ok(FUNCTIONS.registry.udaf(name)?)
}

/// Calls an aggregate function that is known to exist.
pub fn aggregate_call(name: &'static str, arguments: Vec<Expr>) -> Expr {
    FUNCTIONS.aggregate[name].call(arguments)
}

pub fn window_call(
    name: &str,
    arguments: Vec<Expr>,
    partition_by: Vec<Expr>,
    order_by: Vec<SortExpr>,
    frame: Option<WindowFrame>,
) -> Res<Expr> {
    let function = match (FUNCTIONS.window.get(name), FUNCTIONS.aggregate.get(name)) {
        (Some(function), _) => WindowFunctionDefinition::WindowUDF(function.clone()),
        (_, Some(function)) => WindowFunctionDefinition::AggregateUDF(function.clone()),
        _ => refuse!("there is no window function `{name}`"),
    };
    let mut call = WindowFunction::new(function, arguments);
    call.params.window_frame = frame.unwrap_or_else(|| WindowFrame::new(Some(true)));
    (call.params.partition_by, call.params.order_by) = (partition_by, order_by);
    Ok(call.into())
}

/// The rows of each plan in turn. Their columns are matched by position.
pub fn union(mut plans: Vec<LogicalPlan>) -> Res<LogicalPlan> {
    if plans.len() == 1 {
        return Ok(plans.remove(0));
    }
    Ok(LogicalPlan::Union(Union::try_new_with_loose_types(
        plans.into_iter().map(Arc::new).collect(),
    )?))
}

/// Gives every expression its types.
pub fn analyze(plan: LogicalPlan) -> Res<LogicalPlan> {
    let mut analyzer = Analyzer::new();
    analyzer.add_function_rewrite(Arc::new(super::formats::PlainFormats));
    Ok(analyzer.execute_and_check(super::blank::resolve(plan)?, &FUNCTIONS.options, |_, _| {})?)
}

struct Settings(OptimizerContext);

impl OptimizerConfig for Settings {
    fn query_execution_start_time(&self) -> Option<chrono::DateTime<chrono::Utc>> {
        self.0.query_execution_start_time()
    }

    fn alias_generator(&self) -> &Arc<datafusion_common::alias::AliasGenerator> {
        self.0.alias_generator()
    }

    fn options(&self) -> Arc<ConfigOptions> {
        self.0.options()
    }

    fn function_registry(&self) -> Option<&dyn FunctionRegistry> {
        Some(&FUNCTIONS.registry)
    }
}

pub fn optimize(plan: LogicalPlan) -> Res<LogicalPlan> {
    let context = OptimizerContext::new_with_config_options(FUNCTIONS.options.clone());
    let context = Settings(context.with_query_execution_start_time(chrono::Utc::now()));
    super::with_stack(|| Ok(Optimizer::new().optimize(analyze(plan)?, &context, |_, _| {})?))
}

/// What SQL sees: the functions, and these tables alone.
pub struct Context(pub Vec<(String, LogicalPlan)>);

struct View(LogicalPlan);

impl TableSource for View {
    fn schema(&self) -> arrow::datatypes::SchemaRef {
        self.0.schema().inner().clone()
    }

    fn get_logical_plan(&self) -> Option<std::borrow::Cow<'_, LogicalPlan>> {
        Some(std::borrow::Cow::Borrowed(&self.0))
    }
}

impl Context {
    pub fn sql_options() -> datafusion_sql::planner::ParserOptions {
        (&FUNCTIONS.options.sql_parser).into()
    }
}

impl ContextProvider for Context {
    fn get_table_source(
        &self,
        name: TableReference,
    ) -> datafusion_common::Result<Arc<dyn TableSource>> {
        match self.0.iter().find(|(known, _)| name.schema().is_none() && known == name.table()) {
            Some((_, plan)) => Ok(Arc::new(View(plan.clone()))),
            None => plan_err!(
                "{}",
                crate::api::unknown(
                    "table",
                    &name.to_string(),
                    self.0.iter().map(|(name, _)| &**name)
                )
            ),
        }
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &FUNCTIONS.planners
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        FUNCTIONS.scalar.get(&name.to_lowercase()).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        FUNCTIONS.higher_order.get(&name.to_lowercase()).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        FUNCTIONS.aggregate.get(&name.to_lowercase()).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        FUNCTIONS.window.get(&name.to_lowercase()).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &FUNCTIONS.options
    }

    fn udf_names(&self) -> Vec<String> {
        FUNCTIONS.scalar.keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        FUNCTIONS.higher_order.keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        FUNCTIONS.aggregate.keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        FUNCTIONS.window.keys().cloned().collect()
    }
}
