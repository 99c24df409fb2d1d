// A page is a function of its address. A filter changes the address, and the page is drawn again.
"use strict";

const ALL = "";

const view = {
  query: new URLSearchParams(location.search),
  isEdit: false, // whether a filter, rather than a link, led here

  get: (key) => view.query.get(key),

  /** Changes the address alone. A value of null removes its key. */
  note(changes, method = "replaceState") {
    for (const [key, value] of Object.entries(changes)) value == null ? view.query.delete(key) : view.query.set(key, value);
    history[method](null, "", `?${view.query}`);
  },

  set(changes) {
    view.note(changes, "pushState");
    view.refresh(true);
  },

  /**
   * A filter, as {value, node}. `options` are values or [value, label]; `all` labels the choice of none of them.
   * With a single choice there is no node.
   */
  filter(key, label, options, { all, usual } = {}) {
    const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
    const choices = all ? [[ALL, all], ...pairs] : pairs;
    const has = (value) => choices.some(([choice]) => choice === value);
    const asked = view.get(key);
    const value = has(asked) ? asked : has(usual) ? usual : choices[0]?.[0];
    if (asked != null && !has(asked)) {
      if (view.isEdit) view.note({ [key]: null });
      else byId("notices").append(notice(`The address asks for ${label} “${asked}”, which has no results here.`));
    }
    const select = el(
      "select",
      { id: `filter-${key}`, onchange: () => view.set({ [key]: select.value }) },
      choices.map(([choice, text]) => el("option", { value: choice, selected: choice === value ? "" : null }, text)),
    );
    return { value, node: pairs.length > 1 && el("label", {}, el("span", {}, label), select) };
  },

  /** A filter in the page's own bar. Returns its value. */
  choose(...definition) {
    const { value, node } = view.filter(...definition);
    byId("filters").append(node || "");
    return value;
  },

  /** Keeps the items that a filter on `read` admits. */
  narrow(items, key, label, read, { order, ...choices } = {}) {
    const values = unique(items.map(read));
    const value = view.choose(key, label, order ? order.filter((one) => values.includes(one)) : values, choices);
    return choices.all && value === ALL ? items : items.filter((item) => read(item) === value);
  },

  /** One drawing at a time, so that a slow one cannot land on top of a later one. */
  queue: Promise.resolve(),
  waiting: 0,
  refresh(isEdit = false) {
    const content = byId("content");
    content.ariaBusy = ++view.waiting > 0;
    view.queue = view.queue.then(async () => {
      const focused = document.activeElement.id;
      content.style.minHeight = `${content.offsetHeight}px`; // or the page would jump while it is empty
      view.isEdit = isEdit;
      fill("notices");
      fill("filters");
      try {
        await view.draw();
        await showRecordInAddress();
      } catch (error) {
        byId("notices").append(notice(error.message));
        reportError(error);
      }
      content.style.minHeight = "";
      if (!byId("dialog").open) byId(focused)?.focus({ preventScroll: true });
      content.ariaBusy = --view.waiting > 0;
    });
  },

  start(draw) {
    view.draw = async () => {
      if (!catalog) await loadCatalog();
      await draw();
    };
    addEventListener("popstate", () => {
      const before = `${view.query}`;
      view.query = new URLSearchParams(location.search);
      if (`${view.query}` !== before) view.refresh();
    });
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => view.refresh());
    view.refresh();
  },
};
