// JupyterLab shows a cell's output only on the page that ran the cell. On any other, such as the same one after
// a reload, this shows the outputs that session/output/replay.py has recorded, and then those that follow.

const OUTPUT_TYPES = ["stream", "display_data", "execute_result", "error"];
const KERNEL_IS_GONE = ["restarting", "autorestarting", "terminating", "dead"]; // among a kernel's statuses

// The connection to the kernel, in a JupyterLab notebook. VS Code's widget manager has only a stand-in for one.
const jupyterLabKernel = ({ widget_manager: manager }) => (manager?.context?.model?.cells ? manager.kernel : null);

const isEnd = (type, content) => type === "status" && content.execution_state === "idle";

// Saving a notebook sorts the keys of its outputs.
function contentOf(outputs) {
  const parts = ({ text, traceback, data }) => [text, traceback, Object.entries(data ?? {}).sort()];
  return JSON.stringify(outputs.map(parts));
}

// A cell that another page has run.
class FollowedCell {
  constructor(cell, { number, running, outputs, clearsAtNextOutput }) {
    this.cell = cell;
    this.number = number;
    this.displayIds = new WeakMap(); // by output, since the user may clear them, and so change their places
    // Writing equal outputs would only mark the notebook as changed.
    if (contentOf(cell.outputs.toJSON()) === contentOf(outputs)) {
      outputs.forEach((output, index) => this.noteDisplayId(index, output));
    } else {
      cell.clearExecution();
      outputs.forEach((output) => this.add(output));
    }
    if (clearsAtNextOutput) cell.outputs.clear(true);
    if (running) cell.executionState = "running";
    else this.end();
  }

  noteDisplayId(index, { transient }) {
    if (transient?.display_id) this.displayIds.set(this.cell.outputs.get(index), transient.display_id);
  }

  add(output) {
    if (!this.cell.outputs.length) this.cell.trusted = true; // as when this page runs a cell
    this.noteDisplayId(this.cell.outputs.add(output) - 1, output);
  }

  updateDisplay(content) {
    const { outputs } = this.cell;
    for (let index = 0; index < outputs.length; index++) {
      const id = this.displayIds.get(outputs.get(index));
      if (!id || id !== content.transient?.display_id) continue;
      outputs.set(index, { ...content, output_type: "display_data" });
      this.noteDisplayId(index, content);
    }
  }

  take(type, content) {
    if (OUTPUT_TYPES.includes(type)) this.add({ ...content, output_type: type });
    else if (type === "clear_output") this.cell.outputs.clear(content.wait);
    else if (isEnd(type, content)) this.end();
  }

  end() {
    if (this.cell.executionCount !== this.number) this.cell.executionCount = this.number;
    this.cell.executionState = "idle";
  }
}

class Replay {
  // Returns null outside JupyterLab's notebooks, and where the pages share one document already.
  static start(model) {
    const kernel = jupyterLabKernel(model);
    const context = kernel && model.widget_manager.context;
    return context && !context.model.collaborative ? new Replay(model, kernel, context) : null;
  }

  constructor(model, kernel, context) {
    this.model = model;
    this.kernel = kernel;
    this.notebook = context.model;
    this.followed = new Map(); // by the id of the request that ran the cell
    this.received = new Set(); // such ids too; these cells may have been run again here since
    this.asked = new Map(); // by such an id, the type of the message that made this page ask for it
    model.on("msg:custom", ({ execution }) => execution && this.follow(execution));
    kernel.iopubMessage.connect(this.onMessage, this);
    kernel.anyMessage.connect(this.onAnyMessage, this);
    kernel.statusChanged.connect(this.onStatus, this);
    const savedAt = Date.parse(context.contentsModel?.last_modified) / 1000 || 0;
    model.send({ topic: "unsaved", page: kernel.clientId, savedAt });
  }

  stop() {
    this.kernel.iopubMessage.disconnect(this.onMessage, this);
    this.kernel.anyMessage.disconnect(this.onAnyMessage, this);
    this.kernel.statusChanged.disconnect(this.onStatus, this);
    for (const { cell } of this.cells()) cell.executionState = "idle";
    this.followed.clear();
  }

  cells() {
    return [...this.followed.values()].filter(({ cell }) => !cell.isDisposed);
  }

  findCell({ cell: id, source }) {
    const cells = Array.from(this.notebook.cells).filter((cell) => cell.type === "code");
    const hasIds = this.notebook.nbformatMinor >= 5; // in an older file, cells get new ids at each load
    return cells.find((cell) => (hasIds ? cell.id === id : cell.sharedModel.getSource() === source));
  }

  follow(execution) {
    if (execution.page === this.kernel.clientId || this.received.has(execution.id)) return;
    this.received.add(execution.id);
    const cell = this.findCell(execution);
    if (!cell) return;
    // An update, such as a run's new name, must not bring back outputs that the user has cleared.
    const isCleared = !execution.running && cell.executionCount !== execution.number;
    if (isCleared && this.asked.get(execution.id) === "update_display_data") return;
    this.forget(cell.id);
    this.followed.set(execution.id, new FollowedCell(cell, execution));
  }

  forget(cellId) {
    for (const [id, { cell }] of this.followed) {
      if (cell.isDisposed || cell.id === cellId) this.followed.delete(id);
    }
  }

  onMessage(_, { header: { msg_type: type }, parent_header: request, content }) {
    if (type === "update_display_data") this.cells().forEach((each) => each.updateDisplay(content));
    const followed = this.followed.get(request.msg_id);
    if (followed) {
      if (!followed.cell.isDisposed) followed.take(type, content);
      return;
    }
    // The other page may have queued more cells, or left one in the background. The kernel may begin to
    // record a cell late, so this asks at the first output, and again at the end.
    if (request.msg_type !== "execute_request" || request.session === this.kernel.clientId) return;
    const isOutput = OUTPUT_TYPES.includes(type) || type === "update_display_data";
    if ((isOutput && !this.asked.has(request.msg_id)) || isEnd(type, content)) {
      this.asked.set(request.msg_id, type);
      this.model.send({ topic: "execution", request: request.msg_id });
    }
  }

  onAnyMessage(_, { direction, msg }) {
    if (direction === "send" && msg.header.msg_type === "execute_request") this.forget(msg.metadata.cellId);
  }

  onStatus(_, status) {
    if (KERNEL_IS_GONE.includes(status)) this.stop();
  }
}
