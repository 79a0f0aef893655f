/** The side panel, which follows the active notebook, and its commands. */

import { ILayoutRestorer, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { Dialog, ICommandPalette, showDialog } from '@jupyterlab/apputils';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { markPlaces } from './automatic';
import { handleClicks } from './clicks';
import { count } from './format';
import { ranksIcon } from './icon';
import { Link } from './link';
import { focusActiveCell } from './notebook';
import { removeDeadPrompts } from './prompts';
import { ACTIONS, View } from './view';

type Action = keyof typeof ACTIONS;

/** Ask what becomes of the ranks' variables. Enter never discards them. */
async function askAboutVariables(link: Link, action: Action): Promise<'keep' | 'discard' | 'cancel'> {
  const { label } = ACTIONS[action];
  const cell = link.report?.state === 'busy' ? 'The running cell will end. ' : '';
  const size = link.report?.size;
  const canKeep = action === 'restart';
  const fate = canKeep ? 'can be copied to the new ranks, or discarded' : 'will be lost';
  const effect = size
    ? `The variables on ${count(size, 'rank')} ${fate}. The notebook's own variables stay.`
    : 'They have not started yet.';
  const choices = canKeep
    ? [
        Dialog.warnButton({ label: 'Discard Variables' }),
        Dialog.okButton({ label: 'Keep Variables', actions: ['keep'] })
      ]
    : [Dialog.warnButton({ label })];
  const job = link.report?.job && !canKeep ? ' Their job is given back.' : '';
  const goingBack = link.report?.going_back && canKeep ? ` ${link.report.going_back}` : '';
  const { button } = await showDialog({
    title: `${canKeep ? 'Restart' : 'Shut down'} the ranks of ${link.notebook.title.label}?`,
    body: `${cell}${effect}${job}${goingBack}`,
    buttons: [Dialog.cancelButton(), ...choices],
    defaultButton: canKeep ? 2 : 0
  });
  return !button.accept ? 'cancel' : button.actions.includes('keep') ? 'keep' : 'discard';
}

/** An input that React controls must be redrawn within its own event, or its cursor jumps to the end. */
function LiveView({ panel }: { panel: RanksPanel }): React.ReactElement {
  const [, redraw] = React.useReducer((times: number) => times + 1, 0);
  const link = panel.link;
  React.useEffect(() => {
    const slot = () => redraw();
    link?.changed.connect(slot);
    redraw();
    return () => void link?.changed.disconnect(slot);
  }, [link]);
  return <View link={link} perform={action => void panel.perform(action)} />;
}

class RanksPanel extends ReactWidget {
  link: Link | null = null;

  constructor() {
    super();
    this.id = 'ezpz-nb-panel';
    this.title.icon = ranksIcon;
    this.title.caption = 'Ranks (ezpz_nb)';
    this.addClass('ezpz-panel');
    document.addEventListener('visibilitychange', () => this._watch());
    handleClicks(this.node, () => this.link && focusActiveCell(this.link.notebook));
  }

  follow(link: Link | null): void {
    this.link?.watch(false);
    this.link = link;
    this._watch();
  }

  async perform(action: Action): Promise<void> {
    const link = this.link;
    if (!link?.can(action)) {
      return;
    }
    const endsRanks = action === 'restart' || action === 'stop';
    const choice = endsRanks ? await askAboutVariables(link, action) : null;
    if (choice !== 'cancel') {
      await link.act(action, { keep: choice === 'keep' });
    }
  }

  protected render(): React.ReactElement {
    return <LiveView panel={this} />;
  }

  protected onAfterShow(): void {
    this._watch();
  }

  protected onAfterHide(): void {
    this._watch();
  }

  private _watch(): void {
    this.link?.watch(this.isVisible && !document.hidden);
    this.update();
  }
}

export const panelPlugin: JupyterFrontEndPlugin<void> = {
  id: 'ezpz-nb:panel',
  description: "Shows and controls the active notebook's ranks.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette],
  activate(
    app,
    notebooks: INotebookTracker,
    restorer: ILayoutRestorer | null,
    palette: ICommandPalette | null
  ) {
    const panel = new RanksPanel();
    app.shell.add(panel, 'left', { rank: 350 });
    restorer?.add(panel, panel.id);

    const links = new WeakMap<NotebookPanel, Link>();
    const linkOf = (notebook: NotebookPanel) => {
      if (!links.has(notebook)) {
        const link = new Link(notebook);
        links.set(notebook, link);
        markPlaces(link);
        removeDeadPrompts(link);
        notebook.title.changed.connect(() => panel.update());
        notebook.model?.contentChanged.connect(
          () =>
            panel.isVisible &&
            (link.can('start') || typeof link.report?.started_with === 'string') &&
            panel.update()
        );
      }
      return links.get(notebook)!;
    };
    const follow = () => panel.follow(notebooks.currentWidget && linkOf(notebooks.currentWidget));
    notebooks.widgetAdded.connect((_, notebook) => linkOf(notebook));
    notebooks.currentChanged.connect(follow);
    follow();

    const addCommand = (name: string, label: string, execute: () => unknown, isEnabled?: () => boolean) => {
      app.commands.addCommand(`ezpz-nb:${name}`, { label, execute, isEnabled });
      palette?.addItem({ command: `ezpz-nb:${name}`, category: 'Ranks' });
    };
    const reveal = () => app.shell.activateById(panel.id);
    addCommand('show-panel', 'Show Ranks', reveal);
    for (const action of Object.keys(ACTIONS) as Action[]) {
      const execute = async () => {
        reveal(); // the outcome is shown there
        await panel.link?.refresh();
        await panel.perform(action);
      };
      addCommand(action, `${ACTIONS[action].label} Ranks`, execute, () => notebooks.currentWidget !== null);
    }
  }
};
