//! Each operation of a frame.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tidemill::frame::arrow::array::RecordBatch;
use tidemill::prelude::*;

use super::{numbers, refusal, shown, table, text};
use crate::support::{assert_mentions, roomy};

fn trips() -> DataFrame {
    table(
        "VendorID,a.b,fare,time\n2,x,10,2020-01-31 23:00:00\n1,y,,2020-02-01 01:30:00\n\
         2,z,4,2020-02-03 12:00:00\n1,x,7,2020-03-08 07:00:00\n2,x,10,2020-03-09 00:00:00\n",
    )
}

#[test]
fn columns_are_chosen_and_computed() {
    let trips = trips();
    assert_eq!(shown(trips.select(["a.b", "vendorid"]).and_then(|own| own.head(2))), "x,2 y,1");
    let size =
        when(col("fare").gt(8), "big").when(col("fare").is_null(), "none").otherwise("small");
    assert_eq!(
        shown(trips.select([size, (col("fare") / col("VendorID")).alias("each")])),
        "big,5.0 none,_ small,2.0 small,7.0 big,5.0"
    );
    let changed = trips
        .with_column("fare", col("fare").fill_null(0) * 2)
        .unwrap()
        .rename("a.b", "zone")
        .unwrap();
    assert_eq!(changed.drop(["time"]).unwrap().columns(), ["VendorID", "zone", "fare"]);
    assert_eq!(
        shown(changed.cast("fare", DataType::Float64).unwrap().select(["fare"])),
        "20.0 0.0 8.0 14.0 20.0"
    );
    assert_eq!(
        shown(
            trips.select([col("a.b")
                .upper()
                .append("1")
                .replace("X", "")
                .try_cast(DataType::Int64)])
        ),
        "1 _ _ 1 1"
    );
    let swapped = col("s").replace_regex("(a+)(b)", "${2}${1}");
    assert_eq!(shown(table("s\naab-ab\nc\n").select([swapped])), "baa-ba c");
    assert_eq!(shown(trips.select([col("fare") - mean("fare")])), "2.25 _ -3.75 -0.75 2.25");
    let share = col("fare").cum_sum().over(["VendorID"]).alias("total");
    assert_eq!(
        shown(trips.select([share, col("fare").shift(-1), col("fare").fill_forward().alias("f")])),
        "10,_,10 _,4,10 14,7,4 7,10,7 24,_,10"
    );
}

#[test]
fn mistakes_are_refused_before_anything_runs() {
    let trips = trips();
    assert_mentions(&trips.select(["fares"]).unwrap_err(), &["no column `fares`", "`VendorID`"]);
    assert_mentions(&trips.filter(col("fare")).unwrap_err(), &["true or false"]);
    assert!(trips.select([mean("a.b")]).is_err() && trips.select([col("time") * 2]).is_err());
    assert_mentions(
        &trips.group_by(["a.b"]).agg([col("fare")]).unwrap_err(),
        &["give it an aggregate"],
    );
    assert_mentions(&trips.rename("fare", "time").unwrap_err(), &["two columns"]);
    assert_mentions(
        &trips.select([(0..100_000).fold(col("fare"), |sum, _| sum + 1)]).unwrap_err(),
        &["200 deep"],
    );
    let longer = |frame: DataFrame, _| frame.with_column("fare", col("fare") + 1);
    assert_eq!(
        shown((0..290).try_fold(trips.clone(), longer).unwrap().select([max("fare")])),
        "300"
    );
    assert_mentions(&(0..400).try_fold(trips, longer).unwrap_err(), &["300 operations"]);
}

#[test]
fn integers_never_wrap_around() {
    let large = table("n\n9000000000000000000\n9000000000000000000\n-9000000000000000000\n");
    assert_eq!(shown(large.select([sum("n")])), "9000000000000000000");
    assert_mentions(&refusal(large.head(2).unwrap().select([sum("n")])), &["does not fit"]);
    assert_mentions(&refusal(large.select([col("n") + col("n")])), &["verflow"]);
}

#[test]
fn rows_are_filtered_and_ordered() {
    let (trips, zones) =
        (trips().drop(["time"]).unwrap(), table("id,zone\n1,y\n2,\n3,z\n").col("zone").unwrap());
    assert_eq!(shown(trips.filter(col("a.b").is_in(["y", "z"]))), "1,y,_ 2,z,4");
    assert_eq!(shown(trips.filter(!col("a.b").is_in_column(&zones))), "2,x,10 1,x,7 2,x,10");
    assert_eq!(
        shown(trips.filter(col("fare").lt(trips.col("fare").unwrap().mean().unwrap()))),
        "2,z,4 1,x,7"
    );
    assert_eq!(shown(trips.sort([col("VendorID").desc()])), "2,x,10 2,z,4 2,x,10 1,y,_ 1,x,7");
    assert_eq!(shown(trips.nsmallest(2, "fare")), "2,z,4 1,x,7");
    assert_eq!(
        shown(trips.with_row_number("at").unwrap().nlargest(2, "fare")),
        "2,x,10,0 2,x,10,4"
    );
    assert_eq!(shown(trips.drop_duplicates(["a.b"])), "2,x,10 1,y,_ 2,z,4");
    assert_eq!(
        shown(trips.unique().unwrap().drop_nulls(["fare"]).unwrap().sort(["fare"])),
        "2,z,4 1,x,7 2,x,10"
    );
    assert_eq!(shown(trips.value_counts("a.b")), "x,3 y,1 z,1");
    let sampled = [1, 13]
        .map(|partitions| shown(numbers(5000).repartition(partitions).unwrap().sample(0.1, 4)));
    assert!(sampled[0] == sampled[1] && (420..580).contains(&sampled[0].split(' ').count()));
}

#[test]
fn groups_have_the_usual_aggregates() {
    let fare = || col("fare");
    let all = [
        count(),
        fare().sum(),
        fare().first(),
        fare().last(),
        fare().count_distinct(),
        fare().median(),
        fare().quantile(0.25),
    ];
    let groups = trips().group_by(["VendorID"]).agg(all).unwrap();
    assert_eq!(groups.columns()[..4], ["VendorID", "count", "fare_sum", "fare_first"]);
    assert_eq!(shown(groups.sort(["VendorID"])), "1,2,7,7,7,1,7.0,7.0 2,3,24,10,10,2,10.0,7.0");
    assert_eq!(
        shown(
            trips()
                .group_by([col("time").month()])
                .agg([max("fare") - min("fare")])
                .unwrap()
                .sort(["time"])
        ),
        "1,0 2,0 3,3"
    );
    assert_eq!(
        shown(trips().resample("time", "1 week").count()),
        "2020-01-27T00:00:00,2 2020-02-03T00:00:00,1 2020-03-02T00:00:00,1 2020-03-09T00:00:00,1"
    );
    assert_eq!(
        shown(table("x,w\n1,a\n2,b\n3,c\n").describe()),
        "count,3.0 mean,2.0 std,1.0 min,1.0 25%,1.5 50%,2.0 75%,2.5 max,3.0"
    );
    let (trips, none) = (trips(), trips().filter(lit(false)).unwrap().col("fare").unwrap());
    let (rows, total, mean) =
        roomy().compute((trips.len(), none.sum::<i64>().unwrap(), none.mean().unwrap())).unwrap();
    assert!((rows, total) == (5, 0) && mean.is_nan());
}

#[test]
fn periods_may_be_spelled_as_for_datasets() {
    let times = table("time\n1969-11-20 07:10:00\n2020-02-29 23:59:00\n");
    let floored = |period| times.select([col("time").floor_time(period)]);
    for (period, starts) in [
        ("6h", "1969-11-20T06:00:00 2020-02-29T18:00:00"),
        ("D", "1969-11-20T00:00:00 2020-02-29T00:00:00"),
        ("MS", "1969-11-01T00:00:00 2020-02-01T00:00:00"),
        ("3MS", "1969-10-01T00:00:00 2020-01-01T00:00:00"),
        ("QS-DEC", "1969-09-01T00:00:00 2019-12-01T00:00:00"),
        ("YS-MAR", "1969-03-01T00:00:00 2019-03-01T00:00:00"),
    ] {
        assert_eq!(shown(floored(period)), starts, "{period}");
    }
    for period in ["1M", "3 MS", "3", "0h", "-1 day", "ME"] {
        let error = floored(period).map(drop).unwrap_err().to_string();
        assert!(error.contains(&format!("`{period}` is not a period")), "{error}");
    }
}

#[test]
fn an_argument_of_the_wrong_type_is_named_once() {
    let error = table("w\na\n").select([mean("w")]).map(drop).unwrap_err().to_string();
    assert!(error.contains("avg(Utf8View)") && error.matches("Utf8View").count() == 1, "{error}");
}

#[test]
fn parts_of_scattered_dates_are_those_of_each_row() {
    // Nine days around 1970, in no order, with nulls.
    let day = |row: usize| (!row.is_multiple_of(5)).then_some(row * 7 % 9);
    let date = |day: usize| if day < 4 { (1969, 12, 28 + day) } else { (1970, 1, day - 3) };
    let line = |row: usize| match day(row).map(date) {
        Some((y, m, d)) => format!("{row},{y}-{m:02}-{d:02} {:02}:59:59\n", row % 24),
        None => format!("{row},\n"),
    };
    let times = table(&format!("row,time\n{}", String::from_iter((0..200).map(line))));
    let parts = [
        col("time").day().alias("day"),
        col("time").strftime("%Y/%m").alias("month"),
        col("time").strftime("%d %H").alias("hour"),
    ];
    let wanted = (0..200).map(|row| {
        let date = day(row).map(date);
        (
            date.map(|(_, _, d)| d as i32),
            date.map(|(y, m, _)| format!("{y}/{m:02}")),
            date.map(|(_, _, d)| format!("{d:02} {:02}", row % 24)),
        )
    });
    let got = roomy().compute(times.select(parts).unwrap()).unwrap();
    assert_eq!(
        got.rows::<(Option<i32>, Option<String>, Option<String>)>().unwrap(),
        Vec::from_iter(wanted)
    );
}

#[test]
fn times_of_any_century_become_text() {
    let times = table("time\n1066-10-14 09:00:00\n9999-12-31 23:59:59\n");
    assert_eq!(shown(times.select([col("time").strftime("%d.%m.%Y")])), "14.10.1066 31.12.9999");
    let formats = times.with_column("format", "%Y").unwrap().persist().unwrap();
    assert_eq!(shown(formats.sql("select to_char(time, format) from self")), "1066 9999");
}

#[test]
fn a_choice_takes_the_first_true_arm_and_spares_the_others() {
    let value = |row: i64, every: i64| (row % every != 0).then_some(row * 37 % 11 - 5);
    let text = |value: Option<i64>| value.map_or(String::new(), |value| value.to_string());
    let line = |row| format!("{},{}\n", text(value(row, 3)), text(value(row, 7)));
    let t = table(&format!("a,b\n{}", String::from_iter((1..150).map(line))));
    let query = "select case when a > 2 then b when b > 0 then 7 when a < 0 then a end x,
        coalesce(a, b, 9) y, case when a <> 0 then 10 / a else b end z from t";
    let wanted = (1..150).map(|row| {
        let (a, b) = (value(row, 3), value(row, 7));
        let x = if a > Some(2) {
            b
        } else if b > Some(0) {
            Some(7)
        } else {
            a.filter(|&a| a < 0)
        };
        (x, a.or(b).or(Some(9)), a.and_then(|a| 10i64.checked_div(a)).or(b))
    });
    let got = roomy().compute(sql(query, [("t", &t)]).unwrap()).unwrap();
    assert_eq!(
        got.rows::<(Option<i64>, Option<i64>, Option<i64>)>().unwrap(),
        Vec::from_iter(wanted)
    );
}

#[test]
fn times_follow_their_zones() {
    let local = || col("time").tz_localize("UTC").tz_convert("America/New_York");
    let hours = trips().select([
        local().hour(),
        local().date().alias("day"),
        col("time").strftime("%d.%m.").alias("text"),
    ]);
    assert_eq!(
        shown(hours),
        "18,2020-01-31,31.01. 20,2020-01-31,01.02. 7,2020-02-03,03.02. 3,2020-03-08,08.03. 20,2020-03-08,09.03."
    );
}

#[test]
fn every_kind_of_join() {
    let (left, right) = (table("k,v\n1,a\n2,b\n"), table("k,v\n2,c\n3,d\n"));
    let kinds = [
        (JoinType::Inner, "2,b,c"),
        (JoinType::Left, "1,a,_ 2,b,c"),
        (JoinType::Right, "2,b,c 3,_,d"),
        (JoinType::Full, "1,a,_ 2,b,c 3,_,d"),
        (JoinType::Semi, "2,b"),
        (JoinType::Anti, "1,a"),
    ];
    for (kind, expected) in kinds {
        assert_eq!(shown(left.join(&right, ["k"], kind).unwrap().sort(["k"])), expected);
    }
    assert_eq!(left.cross_join(&right).unwrap().columns(), ["k", "v", "k_right", "v_right"]);
    assert_eq!(shown(left.join_on(&right, [col("k") + 2], ["k"], JoinType::Inner)), "1,a,3,d");
}

#[test]
fn tables_pivot_and_melt() {
    let wide = roomy().scope(|| trips().pivot(["VendorID"], "a.b", sum("fare"))).unwrap();
    assert_eq!(
        (wide.columns().join(" "), shown(Ok(wide.clone()))),
        ("VendorID x y z".into(), "1,7,_,_ 2,20,_,4".into())
    );
    assert_eq!(shown(wide.melt(["VendorID"], ["x", "z"])), "1,x,7 2,x,20 1,z,_ 2,z,4");
}

#[test]
fn a_shared_function_runs_once_and_an_index_skips_partitions() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counting = |frame: &DataFrame| {
        let calls = calls.clone();
        frame.map_partitions(move |batch: RecordBatch| {
            calls.fetch_add(batch.num_rows().min(1), Relaxed);
            batch.project(&[0])
        })
    };
    let mapped = counting(&numbers(100).repartition(4).unwrap()).unwrap();
    let (rows, top) = roomy().compute((mapped.len(), mapped.nlargest(1, "n").unwrap())).unwrap();
    assert_eq!((rows, text(&top), calls.swap(0, Relaxed)), (100, "99".into(), 4));

    let runtime = roomy();
    let indexed = runtime
        .scope(|| numbers(500_000).select([lit(499_999) - col("n")]).unwrap().set_index("n"))
        .unwrap();
    let firsts = indexed.divisions().unwrap().values::<i64>("first").unwrap();
    assert!(firsts.len() > 2 && firsts[0] == 0 && firsts.is_sorted());
    assert_eq!(
        shown(indexed.loc(firsts[1] - 1..=firsts[1])),
        format!("{} {}", firsts[1] - 1, firsts[1])
    );
    assert_mentions(&mapped.loc(1..2).unwrap_err(), &["set_index"]);
}

#[test]
fn sql_merges_the_keys_of_using_and_picks_distinct_rows() {
    let (left, right) = (table("k,x\n1,a\n2,b\n"), table("k,y\n2,c\n2,e\n3,d\n"));
    let query = |text: &str| sql(text, [("t", &left), ("g", &right)]);
    assert_eq!(
        shown(query("select k, y from t full join g using (k) order by 1, 2")),
        "1,_ 2,c 2,e 3,d"
    );
    assert_eq!(
        shown(query("select k from (select * from t left join g using (k)) order by 1")),
        "1 2 2"
    );
    assert_eq!(shown(query("select k from t left join g using (k) where g.k is null")), "1");
    assert_mentions(
        &query("select k, g.k from t full join g using (k)").unwrap_err(),
        &["ON instead"],
    );
    assert_eq!(shown(query("select distinct on (k) k, y from g order by k, y desc")), "2,e 3,d");
}

#[test]
fn sql_only_reads_what_it_is_given() {
    let trips = trips();
    let query = |text: &str| sql(text, [("trips", &trips)]);
    assert_eq!(
        shown(query(
            r#"SELECT vendorid, SUM(Fare) Total FROM Trips WHERE "a.b" = 'x' GROUP BY 1 ORDER BY total"#
        )),
        "1,7 2,20"
    );
    assert_eq!(
        query("select count(*), max(fare), fare from trips group by fare").unwrap().columns(),
        ["count(*)", "max(fare)", "fare"]
    );
    assert_eq!(shown(query("select 0.06 + 0.01 = 0.07")), "true");
    for writes in [
        "drop table trips",
        "copy trips to 'x.csv'",
        "select 1; select 2",
        "select * into other from trips",
        "set a = 1",
    ] {
        assert_mentions(&query(writes).unwrap_err(), &["only reads"]);
    }
    assert_mentions(&query("select * from '/etc/passwd'").unwrap_err(), &["no table"]);
    let doubling = (1..40)
        .map(|n| format!(", t{n} as (select * from t{0} union all select * from t{0})", n - 1));
    let doubling =
        format!("with t0 as (select 1 n){} select * from t39", String::from_iter(doubling));
    let brackets = format!("select {}1{}", "(".repeat(500), ")".repeat(500));
    for excess in
        [" ".repeat(1 << 20), brackets, format!("select 1{}", "+1".repeat(50_000)), doubling]
    {
        assert_mentions(&query(&excess).unwrap_err(), &["a query can"]);
    }
    assert_eq!(shown(query(&format!("select max(fare{}) from trips", "+1".repeat(900)))), "910");
}

#[test]
fn the_rarer_window_functions_take_text() {
    let query = "select lag(s, 1, 'none') ignore nulls over w, array_agg(s) filter (where s > 'a') over w, \
                 min(s) over (partition by s is null order by s desc) from self window w as (order by n) order by n";
    assert_eq!(shown(table("n,s\n1,b\n2,\n3,c\n").sql(query)), "none,[b],b b,[b],_ b,[b, c],c");
}
