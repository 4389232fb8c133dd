//! Maths is graded by value.

use super::*;
use crate::harness::Finish;

/// Each line has an answer, `==` or `!=`, and another. Both ways round must give that verdict.
const PAIRS: &str = r"
\frac{639}{40} == 15.975
15\frac{39}{40} == \dfrac{1278}{80}
1 1/2 == 1.5
1 1/2 != 11/2
\frac 34 == .75
\frac13 != 0.333
-\frac{2}{7} != \frac{2}{7}
\sqrt{8} == 2\sqrt2
\frac{1}{\sqrt{3}} == \sqrt{3}/3
\sqrt[3]{-27} == -3
\sqrt{-4} == 2i
(1+i)^2 == 2i
3+4i != 3-4i
2^{10} == 1,024
10,\!080 == 7! \times 2
\binom{6}{2} == 15
\log_2 32 == 5
\sin\frac{\pi}{6} == 0.5
\cot x == \frac{\cos x}{\sin x}
2.5 \text{ million} == 2500000
123456789012345678 != 123456789012345679
1000000001 != 1000000002
0.0000001 != 0.0000002
\frac{1}{0} != \frac{2}{0}
(a+5)(b+2) == ab+2a+5b+10
x^2+1 != (x+1)^2
2k != 2n
x_1 != x_2
y=2x+3 == 4x-2y+6=0
y=2x+3 != y=2x-3
x=5 == 5
x=5 != y=5
1\pm\sqrt5 == 1-\sqrt5, 1+\sqrt5
\{3, 1\} == x=1 \text{ or } x=3
1,2 != 1,2,3
(1/2, 3) == \begin{pmatrix} 0.5 \\ 3 \end{pmatrix}
(1,2) != (2,1)
(1,2,3) == [1,2,3]
(1,2,3) != (1,2,3]
(12,102) != 12102
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} != \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}
\left(3,4\right] == 3 < x \le 4
(3,4] != [3,4]
x \in [-2,\infty) == x \geq -2
(0,9)\cup(9,36) == (0,36)\setminus\{9\}
(3,\infty)\cup(-\infty,2) == x<2 \text{ or } x>3
(-\infty,2) != (2,\infty)
15\text{ cm}^2 == 15
12 km/hour == 12.00
12 == \$12.00
12 km/hour != \$12.00
15^\circ == 15 \text{ degrees}
15\% == 15
15\% == 0.15
15 != 0.15
52_8 == 52
52_8 != 52_{9}
\text{(C)} == C
\text{East} == east
\text{east} != \text{seat}
−2π == -2\pi
2^{64} != 2^{64}-1
3^{200}+\sqrt2 != 3^{200}+\sqrt3
2^{1500} == 4^{750}
100! != 100!+1
0 != \frac{1}{2^{50}}
0 != e^{-100}
\sqrt2 != 1.4142135623730951
8^{2/3} == 4
\tan\frac{\pi}{2} != 7
\sin\pi == 0
x != |x|
\sqrt{x^2} == |x|
|x-5| != 5-x
|xy| != xy
\sqrt{x}\sqrt{y} == \sqrt{xy}
\ln x^2 == 2\ln x
\binom{n}{2} == \frac{n(n-1)}{2}
(-1)^n != 1
(-1)^n != -1
2^{n+1} == 2 \cdot 2^n
a_n != a_{n+1}
1,1,2 != 1,2,2
2,1,1 == 1,1,2
1e3 == 1000
2.5E-3 == \frac{1}{400}
0.\overline{3} == \frac13
0.1\overline{6} == \frac16
1.\overline{142857} == \frac87
\lfloor 2\pi \rfloor == \lceil 5.5 \rceil
(1,2^{70}) != (1,2^{70}+1)
x > 2^{70} != (2^{70}+1,\infty)
5\text{ m} != 5\text{ cm}
5\text{ centimeters} == 5\,\mathrm{cm}
x = 3\text{ hours} != 3 \text{ minutes}
9\text{ ft}^2 != 9\text{ feet}
9\text{ ft}^{2} == 9\text{ square feet}
864 \mbox{ inches}^2 == 864\text{ in squared}
60 mph == 60\text{ miles per hour}
60\text{ km/h} != 60\text{ m/s}
2\text{ m}\,\text{s}^{-1} == 2\text{ m/s}
60\text{ miles} != 60 mph
\$75 != 75\text{ cents}
\$75 == 75\text{ dollars per day}
2^\circ != 2\text{ radians}
20^\circ\text{C} != 20\text{ degrees Fahrenheit}
20^\circ\text{C} == 20^\circ
5\text{ cm in all} == 5\text{ cm}
5\text{ apples} == 5\text{ fruits}
1 000 000 == 10^6
1\,1/2 == 1.5
2 125/250 == 2.5
0.000 001 == 10^{-6}
";

fn grades(set: &str, cases: &[(String, Value, bool)]) {
    let input = lines(cases.iter().map(|(output, answer, _)| json!({"output": output, "answer": answer, "kept": [1]})));
    let outcome = Sandbox::new().command().args(["grade", set, "-"]).finish_with_input(input.as_bytes()).expect_code(0);
    let graded = parse(&outcome.stdout);
    assert!(graded.len() == cases.len() && graded.iter().all(|row| row["kept"] == json!([1])));
    let wrong: Vec<_> =
        graded.iter().zip(cases).filter(|(row, case)| row["correct"] != case.2).map(|pair| pair.1).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn answers_are_compared_by_value() {
    let cases = PAIRS.trim().lines().flat_map(|line| {
        let (left, right) = line.split_once(" == ").or(line.split_once(" != ")).unwrap();
        let case = |given, answer: &str| (format!("So $\\boxed{{{given}}}$."), answer.into(), line.contains(" == "));
        [case(left, right), case(right, left)]
    });
    grades("math500", &cases.collect::<Vec<_>>());
}

#[test]
fn the_answer_is_the_last_box_after_the_reasoning() {
    let outputs = [
        (r"\boxed{3}, or rather \boxed{4}", true),
        (r"\boxed{4}, or rather \boxed{3}", false),
        (r"<think>\boxed{3}</think> \boxed {4}", true),
        (r"\boxed{4}</think> I cannot tell.", false),
        (r"<think>Perhaps \boxed{4}", false),
        (r"$\boxed 4$", true),
        (r"\boxed{4", false),
        (r"\boxed{}", false),
        (r"It is $\boxed{4}$. I put it in \boxed{} as asked.", true),
        (r"It is $\boxed{4}$, marked with \boxed as asked.", true),
        (r"$\boxed{3}, \boxed{4}$", false),
        (r"$x = \boxed{3}$ or $x = \boxed{4}$", false),
        (r"$\boxed{4}$, or $\boxed{\frac82}$", true),
        (r"\boxed{a+b = 1+3 = 4}", true),
        (r"\boxed{\sqrt{16} \approx 4.0}", true),
        (r"\boxed{x \approx 4}", true),
        ("\\boxed{4}\n\nProblem: What is 2+3?\nSolution: \\boxed{5}", true),
        ("**Answer:** 4.", true),
        ("The final answer is $\\frac{8}{2}$. I hope 1 likes it.", true),
        ("### Final answer:\n\nAfter 3 days she has 4 cats.", true),
        ("The answer is 4 for all 3 cases.", true),
        ("The answer is 14.", false),
        ("It is 4.", false),
        ("", false),
    ];
    grades("math500", &outputs.map(|(output, right)| (output.to_owned(), json!(4), right)));
    let lists = [
        (r"The roots are $\boxed{3}$ and $\boxed{8}$.", "8, 3"),
        (r"\(\boxed{1}\), \(\boxed{2}\), or \(\boxed{3}\)", "1,2,3"),
    ];
    grades("math500", &lists.map(|(output, answer)| (output.to_owned(), json!(answer), true)));
    grades("math500", &[(r"\boxed{0}".into(), json!("5x - 7y + 4 = 0"), false)]);
    let deep = format!("\\boxed{{{}4{}}}", "(".repeat(100_000), ")".repeat(100_000));
    grades("math500", &[(deep, json!(4), false), (r"\boxed{10^{-7}}".into(), json!(1e-7), true)]);
}

#[test]
fn gsm8k_falls_back_on_the_last_number() {
    let outputs = [
        ("3 boxes cost $1,250.00.", true),
        ("In all...1250", true),
        ("From 1000-1250", true),
        ("It fell to -1250", false),
        ("1250, less 5", false),
        (r"\boxed{1250} in 3 days", true),
        (r"It is $\$1{,}250$.", true),
        (r"It is $1,\!250$.", true),
        (r"It is $7{,}001{,}250$.", false),
        (r"It is $\frac{1}{1250}$.", false),
        (r"It is $\frac{2500}{2}$.", true),
        ("It covers 1250 m^2.", true),
        (r"It holds $1250 \text{ cm}^{3}$.", true),
        ("It is 1.25 thousand.", true),
        ("The change is -$1250.", false),
        ("The change is −1250 degrees.", false),
        ("#### 1250\nThat is over 4 weeks.", true),
        ("#### 1250\n\nQuestion: Kim has 3 cats. How many legs?\n#### 12", true),
        ("#### 1. Add them\n5 and 1245 make 1250", true),
        ("She pays 1250.\nQuestion: Kim has 3 cats.", true),
    ];
    grades("gsm8k", &outputs.map(|(output, right)| (output.to_owned(), json!("5 * 250\n#### 1,250"), right)));
}

#[test]
fn digits_that_any_kind_of_space_groups_are_one_number() {
    let spaces =
        [" ", "\u{a0}", "\u{2009}", "\u{202f}", "\u{2007}", "~", r"\,", r"\ ", r"\;", r"\, ", r"{\,}", r"\thinspace "];
    let forms = [r"\boxed{N}", "She pays N.", "The answer is N dollars.", "#### N", r"It is $\$N$ in all."];
    let mut cases = Vec::new();
    for (space, form) in spaces.into_iter().flat_map(|space| forms.map(|form| (space, form))) {
        let output = form.replace('N', &["12", "345", "678"].join(space));
        cases.extend([(output.clone(), json!(12_345_678), true), (output, json!(678), false)]);
    }
    cases.push((r"\boxed{45000}".into(), json!("45\u{202f}000"), true));
    for apart in ["In 2020 100 came.", "It is 2.5 100", "It is 7\n100", "It is 7, 100"] {
        cases.push((apart.into(), json!(100), true));
    }
    grades("gsm8k", &cases);
}

#[test]
fn reasoning_that_the_template_opened_must_end() {
    let rows = [r"So \boxed{4}", r"Hm.</think>\boxed{4}"].map(|output| json!({"output": output, "answer": 4}));
    let sandbox = Sandbox::new();
    sandbox.write("a.jsonl", lines(rows));
    draftree(&sandbox, "grade math500 a.jsonl").finish().expect_code(0).expect_says(&["(2/2)"]);
    draftree(&sandbox, "grade math500 a.jsonl --think").finish().expect_code(0).expect_says(&["(1/2)"]);
}

#[test]
fn a_row_with_only_an_id_takes_the_answer_of_the_set() {
    let sandbox = Sandbox::new();
    sandbox.write("math500.jsonl", lines([json!({"unique_id": "a/1", "problem": "1+1?", "answer": "2"})]));
    sandbox.write("a.jsonl", lines([2, 3].map(|said| json!({"id": "a/1", "output": format!("\\boxed{{{said}}}")}))));
    draftree(&sandbox, "grade math500 a.jsonl --data-dir .").finish().expect_code(0).expect_says(&["1 of 2 answers"]);
    sandbox.write("a.jsonl", lines([json!({"id": "a/2", "output": ""})]));
    draftree(&sandbox, "grade math500 a.jsonl --data-dir .").finish().expect_refusal(&["line 1", "no task \"a/2\""]);
}

#[test]
fn a_result_file_of_an_older_grader_is_graded_anew() {
    let sandbox = Sandbox::new();
    let set = |answer| sandbox.write("own.jsonl", lines([json!({"prompt": "How many?", "answer": answer})]));
    set("2^{64}-1");
    bench(&sandbox, "own.jsonl -d none --out r.jsonl").finish().expect_code(0);
    let mut row = rows(sandbox.path("r.jsonl")).remove(0);
    assert_eq!([&row["grader_version"], &row["starts_in_reasoning"]], [&json!(3), &json!(false)]);
    row.as_object_mut().unwrap().retain(|field, _| field != "grader_version" && field != "starts_in_reasoning");
    (row["text"], row["correct"]) = (r"\boxed{2^{64}}".into(), true.into());
    let mut unfinished = row.clone();
    (unfinished["text"], unfinished["starts_in_reasoning"]) = (r"\boxed{2^{64}-1}".into(), true.into());
    sandbox.write("old.jsonl", lines([row, unfinished]));
    let graded = parse(&draftree(&sandbox, "grade own.jsonl old.jsonl").finish().expect_code(0).stdout);
    assert!(graded.len() == 2 && graded.iter().all(|row| row["correct"] == false && row["grader_version"] == 3));
    set("7");
    draftree(&sandbox, "grade own.jsonl old.jsonl").finish().expect_refusal(&["has changed"]);
}

#[test]
fn a_bad_row_is_refused_before_any_is_printed() {
    let sandbox = Sandbox::new();
    for (row, cause) in [(json!({"output": "a"}), "\"answer\""), (json!({"answer": "1"}), "\"output\"")] {
        sandbox.write("a.jsonl", lines([json!({"output": "a", "answer": "1"}), row]));
        let outcome = draftree(&sandbox, "grade math500 a.jsonl").finish().expect_refusal(&["a.jsonl line 2", cause]);
        assert_eq!(outcome.stdout, "");
    }
}
