use super::*;
use crate::engine::model::set;

fn problem(text: &str) -> String {
    parse(text, Some(&set("0-7"))).unwrap_err().in_file(Path::new("c.yaml")).to_string()
}

#[test]
fn the_documented_example_is_valid() {
    let reference = include_str!("../../../docs/reference/configuration.md");
    let example = reference.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(parse(example, None).unwrap().unwrap().reserved.cpus, Some(set("0-1")));
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let clean = parse("reserved:\n  cpus: \"0-1\"\nquota: keep\n", None).unwrap();
    for saved in [
        "\u{feff}reserved:\r\n  cpus: 0-1 # two\r\nquota: keep\r\n".as_bytes(),
        b"---\n# a comment\nreserved:\n  cpus: 0, 1\nplacement:\ntrustedNamespaces:\nquota: 'keep'\n---\n",
        b"reserved: {cpus: [0, 1]}\nquota: keep\n...\n",
        b"{\n\t\"reserved\": {\"cpus\": \" 0 - 1 \"},\n\t\"quota\": \"keep\"\n}",
    ] {
        let text = files::decode(saved).unwrap();
        assert_eq!(parse(text, None), Ok(clean.clone()), "{text}");
    }
    assert_eq!(parse("reserved:\n  cpus: 0\n", None).unwrap().unwrap().reserved.cpus, Some(set("0")));
    assert_eq!(parse("# nothing\n", None), Ok(None));
}

#[test]
fn any_number_of_comments_may_follow_a_key() {
    let text = format!("reserved:\n{}  cpus: \"0\"\n", "  # why\n".repeat(4000));
    assert_eq!(parse(&text, None).unwrap().unwrap().reserved.cpus, Some(set("0")));
}

#[test]
fn errors_name_the_file_the_line_and_the_remedy() {
    assert_eq!(
        problem("reserved:\n  strcit: true\n"),
        "c.yaml:2: unknown key \"strcit\"; did you mean \"strict\"? valid here: cpus, count, strict, namespaces"
    );
    assert_eq!(
        problem("version: 1\nquota: kep\n"),
        "c.yaml:2: unknown value \"kep\"; did you mean \"keep\"? valid here: remove, keep"
    );
    assert_eq!(
        problem("reserved:\n  cpus: 3-1\n"),
        "c.yaml:2: the range \"3-1\" runs backwards; put the lower number first"
    );
    assert_eq!(
        problem("\nreserved:\n  cpus: 0,9\n"),
        "c.yaml:3: reserved.cpus names 9, which this machine does not have online; choose from 0-7"
    );
    assert_eq!(
        problem("reserved:\n  count: 8\n"),
        "c.yaml:2: reserving 8 CPUs leaves none to grant on this machine of 8; reserve at most 7"
    );
    assert_eq!(problem("reserved:\n  cpus: 0\n  count: 1\n"), "c.yaml:3: reserved has both cpus and count; keep one");
    assert_eq!(problem("version: 2\n"), "c.yaml:1: version 2 is not known to this release; write version: 1");
    assert_eq!(problem("quota: keep\n---\nquota: remove\n"), "c.yaml: it holds 2 YAML documents; merge them into one");
    assert_eq!(
        problem("version: 1\nquota:\u{a0}keep\nmemory: local\n"),
        "c.yaml:2: YAML does not take U+00A0 for a space; type a plain one in its place"
    );
    assert!(problem("# a\u{a0}note\nquota: kep\n").contains("did you mean"));
    assert!(problem("quota: keep\nquota: remove\n").starts_with("c.yaml:2: duplicate"));
}

#[test]
fn deep_or_explosive_files_are_refused() {
    assert!(parse(&format!("reserved: {{cpus: {}", "[".repeat(100_000)), None).is_err());
    let laughs: String = (1..30).map(|level| format!("&a{level} [*a{0}, *a{0}, *a{0}], ", level - 1)).collect();
    assert!(parse(&format!("reserved: {{cpus: [&a0 0, {laughs}]}}"), None).is_err());
}
